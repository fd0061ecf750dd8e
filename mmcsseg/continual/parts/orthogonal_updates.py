"""Orthogonal weight modification (Zeng et al., 2019): updates orthogonal to old classes' inputs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from mmcv import cnn
from mmengine.dist import all_reduce
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...compat import autocast
from ...models.utils.classifiers import get_new_layers
from ...models.utils.dummy_forward import run_dummy_forward
from ...ops import ANY_OLD, IGNORE
from ...utils.validation import Fraction, PositiveFloat
from ..context import BaseLearner
from ..part import Batch, Part, PassStage, Stage

_MAX_IMAGES = 256
# A layer with this ‖W‖² / fan-in, as in a ResNet's last stage, trains at the configured learning rate.
_REFERENCE_GAIN = 0.2
# Relative to the weight's norm. A ResNet seldom reaches it, but a narrow network would far exceed it.
_MAX_GRADIENT_NORM = 0.01


@MODELS.register_module()
class OrthogonalUpdates(Part):
    """Train the last layers with gradients projected away from the inputs of old classes.

    Each layer has an input covariance C = Σ x xᵀ. Its gradient is multiplied by (I + C / s)⁻¹, where
    s is ``slack`` times C's mean eigenvalue, and by its mean squared weight, so that one learning
    rate suits any model. That requires SGD: Adam would undo both. Earlier layers, norms and biases
    are frozen after step 0, and the classifier trains as usual.

    Args:
        share: The fraction of the backbone's convolutions and linear layers to train, from the end.
            Those of the neck and the head are always trained.
        slack: Directions whose eigenvalue exceeds this fraction of the mean are suppressed.
        background_weight: The weight in C of a background position; an old class's is 1.
        rereads: Whether to read the earlier steps' images once when the run starts from another
            method's checkpoint. Otherwise C covers only what the teacher finds in the new images.
    """

    needs_teacher = True
    provides = ('layers',)
    requires = ('gradients',)
    step_0 = None
    remembered = ('moments', 'steps_measured')

    def __init__(
        self,
        share: Fraction = 0.25,
        slack: PositiveFloat = 0.03,
        background_weight: PositiveFloat = 0.05,
        rereads: bool = True,
    ) -> None:
        super().__init__()
        self.share, self.slack, self.background_weight = share, slack, background_weight
        self.rereads = rereads
        self.moments: dict[str, Tensor] = {}
        self.steps_measured = 0
        self._projections: dict[str, Tensor] = {}
        self._hooks = ExitStack()

    def catch_up(self, learner: BaseLearner, step: int) -> list[PassStage]:
        if not self.rereads or step < self.steps_measured:
            return []
        return [self._build_pass(learner, self._find_trained_layers(learner), step, early=False)]

    def stages(self, learner: BaseLearner) -> list[Stage]:
        layers, phases = (
            self._find_trained_layers(learner),
            (True, False) if learner.step else (False,),
        )
        return [self._build_pass(learner, layers, learner.step, early) for early in phases]

    def after_step(self, learner: BaseLearner) -> None:
        self._hooks.close()
        self._projections.clear()

    def before_training(self, learner: BaseLearner) -> None:
        """Project the trained layers' gradients, and freeze all else but the classifier."""
        if learner.step == 0:
            return
        layers = self._find_trained_layers(learner)
        new = {p for module in get_new_layers(learner.model) for p in module.parameters()}
        weights = {learner.model.get_submodule(name).weight: name for name in layers}
        for parameter in learner.model.parameters():
            if parameter in weights:
                project = partial(self._project, learner, weights[parameter], parameter)
                self._hooks.callback(parameter.register_hook(project).remove)
            elif parameter not in new:
                parameter.requires_grad_(False)

    def _find_trained_layers(self, learner: BaseLearner) -> list[str]:
        """Find the layers to train by a forward pass. Layers that only run in training stay frozen."""
        model, new = learner.model, get_new_layers(learner.model)
        excluded = {inner for module in new for inner in module.modules()}
        dense = [name for name, m in model.named_modules() if _is_dense(m) and m not in excluded]
        inputs: dict[str, Tensor] = {}
        with _capture_inputs(model, dense, inputs):
            run_dummy_forward(model)
        backbone = [name for name in inputs if name.startswith('backbone.')]
        early = backbone[: math.floor(len(backbone) * (1 - self.share))]
        late = [name for name in inputs if name not in early]
        return [name for name in late if model.get_submodule(name).weight.requires_grad]

    def _project(self, learner: BaseLearner, name: str, weight: Tensor, gradient: Tensor) -> Tensor:
        if name not in self._projections:
            projection = _compute_projection(self.moments[name], self.slack)
            self._projections[name] = projection.to(weight.device, learner.half_dtype)
        with autocast(weight.device, learner.half_dtype):
            projected = gradient.movedim(1, -1) @ self._projections[name]
        projected, weight_norm = projected.to(gradient.dtype), weight.detach().norm()
        scale = weight_norm.square() / (weight[0].numel() * _REFERENCE_GAIN)
        limit = _MAX_GRADIENT_NORM * weight_norm / projected.norm().clamp_min(1e-20)
        if learner.context.loss_scaler:
            limit = learner.context.loss_scaler.scale(limit)
        return projected.mul_(scale.minimum(limit)).movedim(-1, 1)

    def _build_pass(
        self, learner: BaseLearner, layers: list[str], step: int, early: bool
    ) -> PassStage:
        """Build a pass that adds to C: of the old classes if ``early``, else of the step's classes."""
        network = learner.teacher if early else learner.model
        inputs: dict[str, Tensor] = {}
        widths = {name: network.get_submodule(name).weight.shape[1] for name in layers}
        sums = {name: torch.zeros(n, n, device=learner.device) for name, n in widths.items()}

        def observe(batch: Batch) -> None:
            weights = self._compute_pixel_weights(learner, batch)
            while inputs:
                name, x = inputs.popitem()
                _add_moments(sums[name], x, weights)

        def finish() -> None:
            for name, total in sums.items():
                all_reduce(total)
                self.moments[name] = self.moments.get(name, 0) + total.cpu()
            self.steps_measured = step if early else step + 1

        capture = partial(_capture_inputs, network, layers, inputs)
        return PassStage(
            observe, finish, early, limit=_MAX_IMAGES, watching=capture, shareable=True
        )

    def _compute_pixel_weights(self, learner: BaseLearner, batch: Batch) -> Tensor:
        labels, first_class = batch.labels[:, None], int(learner.has_background)
        is_protected = (labels >= first_class) & (labels != ANY_OLD) & (labels != IGNORE)
        if batch.teacher is not None:
            prediction = batch.teacher.logits.argmax(1, keepdim=True).float()
            is_protected = ~is_protected & (
                F.interpolate(prediction, labels.shape[2:]) >= first_class
            )
        return torch.where(is_protected, 1.0, self.background_weight)


def _is_dense(module: nn.Module) -> bool:
    """Exclude subclasses, whose input may have another layout."""
    is_plain = type(module) in (nn.Linear, nn.Conv2d, cnn.Linear, cnn.Conv2d)
    return is_plain and getattr(module, 'groups', 1) == 1


@contextmanager
def _capture_inputs(
    model: nn.Module, names: list[str], inputs: dict[str, Tensor]
) -> Iterator[None]:
    """Store each layer's latest input in ``inputs``, in the order of first execution."""

    def store_input(name: str, layer: nn.Module, arguments: tuple) -> None:
        is_linear = isinstance(layer, nn.Linear)
        inputs[name] = arguments[0].flatten(0, -2) if is_linear else arguments[0]

    with ExitStack() as hooks:
        for name in names:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(store_input, name)))
        yield


def _add_moments(total: Tensor, x: Tensor, weights: Tensor) -> None:
    """Add Σ w x xᵀ to ``total``. Tokens have no known position, so they get the mean weight."""
    if x.ndim == 2:
        vectors, weight = x.float(), weights.mean()
    else:
        vectors = x.movedim(1, -1).flatten(0, 2).float()
        weight = F.adaptive_avg_pool2d(weights, (x.shape[2], x.shape[3])).view(-1, 1)
    total.addmm_((vectors * weight).T, vectors)


def _compute_projection(moments: Tensor, slack: float) -> Tensor:
    scale = (slack * moments.diagonal().mean()).clamp_min(1e-20)
    return torch.linalg.inv(torch.eye(len(moments)) + moments / scale)
