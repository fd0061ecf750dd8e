"""A frozen segmentor with one added branch per step: score fusion, extended to dense prediction."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...compat import autocast, disable_activation_checkpointing
from ...ops.score_fusion import OTHER
from ...utils.errors import InputError
from ..layers.branch import Branch, call_before_module, find_trunk
from ..layers.score_fusion import ScoreFusion, check_choices
from ..utils.dummy_forward import run_dummy_forward
from ..utils.growable import Growable, StateDict, select_rows
from ..utils.module_replacement import match_modules
from ..utils.output_cache import OutputCache


class _ReachedCutError(Exception):
    pass


@MODELS.register_module()
class FusedEncoderDecoder(EncoderDecoder, Growable):
    """An ``EncoderDecoder`` that adds a branch in each later step and fuses the branches' logits.

    Without branches it behaves as mmseg's ``EncoderDecoder`` and has the same state dict.

    Args:
        *args: As for mmseg's ``EncoderDecoder``.
        cut: The module at which a branch begins: a stage such as ``'backbone.layer4'``,
            ``'decode_head'``, or ``'decode_head.conv_seg'``. The modules before it are the trunk.
        pooler: See :class:`ScoreFusion`.
        router: See :class:`ScoreFusion`.
        cosine: Give branches cosine classifiers.
        **kwargs: As for mmseg's ``EncoderDecoder``.
    """

    step_modules = ('branches', 'fusion')
    required_method = 'score_fusion'
    step_arguments = ('cut', 'pooler', 'router', 'cosine')
    branches: Any
    fusion: Any

    def __init__(
        self,
        *args: Any,
        cut: str = 'decode_head',
        pooler: str = 'margin',
        router: str | None = None,
        cosine: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_choices(pooler, router)
        if not isinstance(getattr(self.decode_head, 'conv_seg', None), nn.Conv2d):
            raise InputError(
                f'Branches need a conv_seg, which {type(self.decode_head).__name__} lacks.'
            )
        self.cut = match_modules(self, cut, 'model.cut')[0]
        self.pooler, self.router, self.cosine = pooler, router, cosine
        self.branches, self.fusion = nn.ModuleList(), None
        self._cache = OutputCache((), copies=False)

    def add_branch(
        self,
        old: Sequence[int],
        new: Sequence[int],
        step: int,
        outputs: int,
        removed: Sequence[int] = (),
    ) -> None:
        """Freeze the model, and add a trainable copy of the base model from ``cut`` on.

        Args:
            old, new: The output index of each logit of the base model and of the new branch. The
                first of each is the background, or ``OTHER`` if there is none.
            step: The current step. Branches of this step or later ones are removed first.
            outputs: The number of outputs after fusion.
            removed: The outputs of removed classes, which must not compete with the new branch.
        """
        del self.branches[sum(int(branch.step) < step for branch in self.branches) :]
        previous = self.fusion if self.branches else None
        classes = previous.classes[: len(self.branches) + 1] if previous else [old]
        self.requires_grad_(False)
        self._append_branch(len(new), step)
        self._set_fusion([*classes, new], outputs)
        if previous:
            kept = (slice(sum(map(len, classes))), slice(sum(previous.widths[: len(classes)])))
            self.fusion.cross.data[kept] = previous.cross[kept]
        old_outputs = [output for branch in classes for output in branch]
        limits = {
            row: len(old_outputs) for row, output in enumerate(old_outputs) if output in removed
        }
        if previous and previous.removed is not None:
            limits.update(previous.removed.tolist())
        if limits:
            self.fusion.removed = self.fusion.class_rows.new_tensor(list(limits.items()))
        self._freeze_unused_parameters(self.branches[-1])

    @staticmethod
    def reorder_state(state: StateDict, indices: Sequence[int]) -> dict[str, Tensor]:
        key = 'fusion.class_rows'
        return {key: select_rows(state[key], indices, -1)} if key in state else {}

    def check_method(self, capabilities: set[str]) -> None:
        if self.branches and 'branches' not in capabilities:
            raise InputError(
                'The checkpoint has branches, which only score fusion can add to: inherit '
                "'mmcsseg::_base_/methods/score_fusion.py'."
            )

    def get_new_layers(self) -> dict[nn.Module, int]:
        """Return the newest branch's classifier, with its number of input channels."""
        return {b.classifier: b.classifier.in_channels for b in self.branches[-1:]}

    def resize_to_state_dict(self, state: StateDict, prefix: str = '') -> None:
        """Add or remove branches, so that ``state`` loads."""
        rows = state.get(f'{prefix}fusion.class_rows')
        sizes: list[int] = []
        while (key := f'{prefix}branches.{len(sizes)}.classifier.weight') in state:
            sizes.append(len(state[key]))
        current_sizes = [branch.classifier.out_channels for branch in self.branches]
        kept = sum(current_sizes[: n + 1] == sizes[: n + 1] for n in range(len(current_sizes)))
        del self.branches[kept:]
        for size in sizes[len(self.branches) :]:
            self._append_branch(size, 0)
        self.fusion = None
        if rows is not None and sizes:
            sizes.insert(0, len(state[f'{prefix}fusion.cross']) - sum(sizes))
            classes = [
                [column.index(row) if row in column else OTHER for row in range(size)]
                for column, size in zip(rows.T.tolist(), sizes, strict=True)
            ]
            self._set_fusion(classes, len(rows))
            if (removed := state.get(f'{prefix}fusion.removed')) is not None:
                self.fusion.removed = removed.to(self.fusion.class_rows, copy=True)

    def train(self, mode: bool = True) -> 'FusedEncoderDecoder':
        """Only the newest branch leaves eval mode."""
        super().train(mode and not self.branches)
        self.branches[-1:].train(mode)
        self.training = mode
        return self

    def forward_newest_branch(self, images: Tensor) -> Tensor:
        """Return the newest branch's logits. The base model runs only up to ``cut``."""

        def stop_forward() -> None:
            raise _ReachedCutError

        with (
            torch.no_grad(),
            self._cache.record_outputs(self),
            call_before_module(self.get_submodule(self.cut), stop_forward),
            suppress(_ReachedCutError),
        ):
            super()._forward(images)
        return self._run_branches(self.branches[-1:], images)[0][0]

    def forward_all_branches(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the logits and the features of the base model and each branch; the trunk runs once."""
        logits, features = self._forward_base(images)
        other, *classes = self.fusion.classes[0]
        class_logits = logits[:, classes]
        # Without a background, the base classes' probabilities sum to 1 unless a branch predicts.
        other_logit = class_logits.logsumexp(1, True) if other == OTHER else logits[:, other, None]
        base_logits = torch.cat([other_logit, class_logits], 1)
        outputs = [(base_logits, features), *self._run_branches(self.branches, images)]
        return [z for z, _ in outputs], [h for _, h in outputs]

    def _forward(self, inputs: Tensor, data_samples: Any = None) -> Tensor:
        if self.fusion is None:
            return super()._forward(inputs)
        outputs = self.forward_all_branches(inputs)
        size = None if self.fusion.is_linear else inputs.shape[2:]
        with autocast(inputs.device, None):
            return self.fusion(*outputs, size, self.align_corners)

    def encode_decode(self, inputs: Tensor, batch_img_metas: list[dict]) -> Tensor:
        logits, size = self._forward(inputs), inputs.shape[2:]
        return F.interpolate(logits, size, mode='bilinear', align_corners=self.align_corners)

    def _forward_base(self, images: Tensor) -> tuple[Tensor, Tensor]:
        inputs: list[Tensor] = []
        classifier = self.decode_head.conv_seg
        with (
            self._cache.record_outputs(self),
            classifier.register_forward_pre_hook(lambda _, args: inputs.extend(args)),
        ):
            return super()._forward(images), inputs[0]

    def _run_branches(self, branches: Any, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        outputs = [branch(images) for branch in branches]
        self._cache.clear()
        return outputs

    def _append_branch(self, num_outputs: int, step: int) -> None:
        is_first = not self.branches
        if is_first:
            trunk = find_trunk(self, self.get_submodule(self.cut), super()._forward)
            if trunk is None:
                raise InputError(f'model.cut names {self.cut}, which plays no part in prediction.')
            self._cache = OutputCache(trunk, copies=False)
        self.branches.append(Branch(self, self._cache, num_outputs, step, self.cosine))
        self.train(self.training)
        if is_first and not run_dummy_forward(self, self._matches_base_output):
            raise InputError(
                f'This model overwrites the input of {self.cut} in place: set model.cut elsewhere.'
            )

    def _matches_base_output(self, images: Tensor) -> bool:
        expected = self._forward_base(images)[1]
        actual = self._run_branches(self.branches, images)[0][1]
        return torch.allclose(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)

    def _freeze_unused_parameters(self, branch: nn.Module) -> None:
        """Freeze parameters without a gradient, such as a position embedding, which would stall DDP."""
        parameters = list(branch.requires_grad_().parameters())
        forward = torch.enable_grad()(lambda x: self.forward_newest_branch(x).sum())
        with disable_activation_checkpointing(branch):
            total = run_dummy_forward(self, forward)
        gradients = torch.autograd.grad(total, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def _set_fusion(self, classes: Sequence[Sequence[int]], num_classes: int) -> None:
        classifier = self.decode_head.conv_seg
        widths = [classifier.in_channels] * len(classes)
        layer = ScoreFusion(classes, widths, num_classes, self.pooler, self.router)
        self.fusion = layer.to(classifier.weight).requires_grad_(False)

    def _load_from_state_dict(self, state: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        self.resize_to_state_dict(state, prefix)
        super()._load_from_state_dict(state, prefix, *args, **kwargs)
