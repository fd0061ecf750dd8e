"""Self-adaptation: adapt a model to one image, predict it, and restore the weights."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ..compat import autocast, disable_activation_checkpointing, get_amp_dtype, get_input_divisor
from ..inference.predictor import Predictor, disable_cudnn_benchmark
from ..models.layers.san import SaN, find_adaptable_norms, use_san
from ..models.utils.classifiers import get_training_modules
from ..models.utils.conv_bn_fusion import copy_and_fold, fold_rc_blocks
from ..models.utils.dummy_forward import compute_logits, get_min_input_size
from ..models.utils.output_cache import OutputCache, find_outermost_modules
from ..ops import IGNORE, UNSEEN_LOGIT, PixelTargets, confident_labels, fuse_views, pixel_loss
from ..utils.errors import InputError
from .layers import select_adapted_parameters
from .scales import infer_train_size
from .settings import Adaptation, AdaptationSource
from .views import generate_views, rescale_image, resize_image

_STATISTICS_DECAY = 0.9  # The factor on the running statistics per update, in the released mode.


class _DivergenceError(Exception):
    """The updates have made the model worse at its own labels."""


class SelfAdaptation(Predictor):
    """Predicts with a private copy of a segmentor, which adapts to each image on its own.

    Args:
        model: An ``EncoderDecoder``, which is never changed.
        settings: A level or preset, or a dict of settings.
        config: The config that ``model`` was trained with, which gives the default ``train_size``.
            By default ``model.cfg``, which mmseg's ``init_model`` sets.

    Attributes:
        losses: The last image's loss before each update.
        diverged: The number of images that got the SaN prediction because their updates diverged.
    """

    def __init__(
        self,
        model: Any,
        settings: AdaptationSource = 'full',
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings = Adaptation.from_config(settings)
        if self.settings.train_size is None:
            train_size = infer_train_size(config or getattr(model, 'cfg', {}))
            self.settings = replace(self.settings, train_size=train_size)
        super().__init__(model, tiled=False)
        self.half_dtype = get_amp_dtype(self.device) if self.settings.amp else None
        self.losses: list[float] = []
        self.diverged = 0
        self._parameters = select_adapted_parameters(self.model, self.settings)
        self._min_side = get_min_input_size(self.model)
        self._norms = [module for module in self.model.modules() if isinstance(module, SaN)]
        self._state = [*self._parameters, *nn.ModuleList(self._norms).buffers()]
        self._initial_state: list[Tensor] = []
        self._constant_modules: list[str] = []
        if self.settings.level == 'full':
            self._prepare_updates()

    def _prepare_updates(self) -> None:
        for parameter in self._parameters:
            parameter.requires_grad_()
        self._initial_state = [tensor.detach().clone() for tensor in self._state]
        # Modules that depend on no trained weight run once, so their momentum covers all updates.
        with disable_activation_checkpointing(self.model):
            self._constant_modules = find_outermost_modules(
                self.model, _is_constant, torch.enable_grad()(self._run_model)
            )
        run_once = set(
            nn.ModuleList(map(self.model.get_submodule, self._constant_modules)).modules()
        )
        iterations = self.settings.iterations
        for norm in self._norms:
            norm.momentum = 1 - _STATISTICS_DECAY ** (iterations if norm in run_once else 1)

    def _copy_model(self, model: Any) -> Any:
        if model.out_channels == 1:
            raise InputError('Adaptation needs one output for each class, not out_channels=1.')
        model = fold_rc_blocks(copy.deepcopy(model))
        # Norms that never run must not count as adaptable.
        for name in get_training_modules():
            setattr(model, name, None)
        if self.settings.level == 'none':
            return copy_and_fold(model)
        if self.settings.level == 'san' or find_adaptable_norms(model):
            use_san(model, self.settings.alpha)
        else:
            print_log('The model has no BatchNorm, so it adapts without SaN.', 'current')
        model.eval()
        return model.requires_grad_(False)

    def test_step(self, batch: dict[str, Any]) -> list[Any]:
        """Return the batch's data samples with logits and labels, as a segmentor's ``test_step`` does."""
        for image, sample in zip(batch['inputs'], batch['data_samples'], strict=True):
            logits = self._compute_logits(image, sample.get('img_path'))[0]
            size = sample.get('ori_shape', image.shape[1:])[:2]
            logits = self._resize_logits(self._resize_logits(logits, image.shape[1:]), size, False)
            self.model.postprocess_result(logits, [sample])
        return batch['data_samples']

    @torch.no_grad()
    def _compute_logits(self, image: Tensor, name: Any = None) -> tuple[Tensor, tuple[int, int]]:
        height, width = image.shape[1:]
        inputs = self._normalize_image(image)[:, :, :height, :width]
        low, high = sorted(self.settings.max_size)
        if height * width > low * high:
            inputs = resize_image(inputs, (low, high) if height <= width else (high, low))
        with disable_cudnn_benchmark():
            return self.adapt(inputs, name), (height, width)

    @torch.no_grad()
    def adapt(self, image: Tensor, name: Any = None) -> Tensor:
        """Return (1, K, h, w) logits for a normalized (1, C, H, W) ``image``; ``name`` is for the log."""
        if self.settings.level in ('none', 'san'):
            return self._run_model(image)
        probabilities = self.compute_fused_probabilities(image)
        if self.settings.level == 'views':
            return probabilities.log_().clamp_min_(UNSEEN_LOGIT)
        labels = confident_labels(probabilities, self.settings.threshold).byte()
        del probabilities
        self.losses = []
        if not self.settings.iterations or (labels == IGNORE).all():
            return self._run_model(image)
        with (
            suppress(_DivergenceError),
            self._restore_state_on_exit(),
            disable_activation_checkpointing(self.model),
        ):
            return self._predict_after_updates(image, labels)
        self.diverged += 1
        print_log(
            f'Adaptation diverged on {name or "an image"}, so it gets the SaN prediction. If many '
            'do, lower adaptation.lr.', 'current', logging.WARNING,
        )  # fmt: skip
        return self._run_model(image)

    def compute_fused_probabilities(self, image: Tensor) -> Tensor:
        """Return the mean (1, K, H, W) probabilities over the views of ``image``."""
        views = generate_views(image, self.settings, self.model.data_preprocessor, self._min_side)
        probabilities = (
            (self._resize_logits(self._run_model(view), view.shape[2:]).softmax(1), mirrored)
            for view, mirrored in views
        )
        return fuse_views(probabilities, (image.shape[2], image.shape[3]))

    def _predict_after_updates(self, image: Tensor, labels: Tensor) -> Tensor:
        settings = self.settings
        inputs = rescale_image(image, settings.update_scale, self._min_side)
        labels = F.interpolate(labels[None], inputs.shape[2:], mode='nearest-exact')[0]
        targets = PixelTargets(
            (inputs.shape[2], inputs.shape[3]), 0, labels,
            label_weight=labels.numel() / (labels != IGNORE).sum().clamp_min(1).double(),
            align_corners=self.model.align_corners,
        )  # fmt: skip
        is_released = settings.mode == 'released'
        for norm in self._norms:
            norm.train(is_released)

        cache = OutputCache(self._constant_modules, copies=True)
        with cache.record_outputs(self.model):
            losses = [self._run_update(inputs, targets)]
        with cache.replay_outputs(self.model):
            losses += [self._run_update(inputs, targets) for _ in range(1, settings.iterations)]
        self.model.eval()
        with ExitStack() as reuse:
            if inputs is image and not is_released:
                reuse.enter_context(cache.replay_outputs(self.model))
            logits = self._run_model(image)
        self.losses = torch.stack(losses).tolist()
        if not (self.losses[-1] <= 2 * self.losses[0] + 0.1 and logits.isfinite().all()):
            raise _DivergenceError
        return logits

    def _run_update(self, image: Tensor, targets: PixelTargets) -> Tensor:
        with torch.enable_grad():
            loss = pixel_loss(self._run_model(image), targets)
            # float16 would lose the gradients of so many pixels.
            scale = 1024.0 if self.half_dtype == torch.float16 else 1.0
            gradients = torch.autograd.grad(loss * scale, self._parameters, allow_unused=True)
        used = [(p, g) for p, g in zip(self._parameters, gradients, strict=True) if g is not None]
        torch._foreach_add_(*map(list, zip(*used, strict=True)), alpha=-self.settings.lr / scale)
        return loss.detach()

    @contextmanager
    def _restore_state_on_exit(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.model.eval()
            for tensor, original in zip(self._state, self._initial_state, strict=True):
                tensor.copy_(original)

    def _run_model(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        divisor = get_input_divisor(self.model)
        padded = F.pad(image, (0, -width % divisor, 0, -height % divisor))
        with autocast(self.device, self.half_dtype):
            logits = compute_logits(self.model, padded.to(memory_format=self.memory_format))
        logits = logits.to(image.dtype)
        if padded.shape == image.shape:
            return logits
        return self._resize_logits(logits, padded.shape[2:])[:, :, :height, :width]

    def _resize_logits(self, logits: Tensor, size: Any, use_model_alignment: bool = True) -> Tensor:
        align_corners = use_model_alignment and self.model.align_corners
        if logits.shape[2:] == tuple(size):
            return logits
        return F.interpolate(logits, tuple(size), mode='bilinear', align_corners=align_corners)


def _is_constant(output: Any) -> bool:
    """Return whether ``output`` needs no gradient. An opaque object, such as the neck's, may."""
    return all(
        not x.requires_grad if isinstance(x, Tensor) else isinstance(x, int | float | None)
        for x in tree_flatten(output)[0]
    )
