"""EWF (Xiao et al., CVPR 2023): interpolate between the weights before and after a step."""

import math
from functools import partial

import torch
from mmseg.registry import MODELS
from torch import Tensor

from ...models import RCConv
from ...models.utils.classifiers import get_trained_classifiers
from ...utils.validation import PositiveFraction
from ..context import BaseLearner
from ..part import Part


@MODELS.register_module()
class WeightFusion(Part):
    """Interpolate every tensor of the previous model, statistics included, with its trained value.

    RC blocks are interpolated as merged kernels, since their branches change roles between steps.

    Args:
        alpha: The mixing weight of the trained values. The default is √(new classes / all classes),
            or √(1 / steps so far) for a step that adds no class.
        freeze_old_rows: Whether to zero the gradient of the classifier's old rows, as EWF's code does.
    """

    requires = ('gradients',)
    step_0 = None
    remembered = ('previous',)

    def __init__(self, alpha: PositiveFraction | None = None, freeze_old_rows: bool = True) -> None:
        super().__init__()
        self.alpha, self.freeze_old_rows = alpha, freeze_old_rows
        self.previous: dict[str, Tensor] = {}

    def at_boundary(self, learner: BaseLearner) -> None:
        if learner.step >= 0:
            state = learner.model.state_dict().items()
            self.previous = {k: v.to('cpu', copy=True) for k, v in state if v.is_floating_point()}

    def before_step(self, learner: BaseLearner) -> None:
        if self.freeze_old_rows and learner.scenario.get_new_classes(learner.step):
            for classifier in get_trained_classifiers(learner.model):
                for parameter in classifier.parameters():
                    parameter.register_hook(partial(_zero_first_rows, learner.num_old))

    @torch.no_grad()
    def after_training(self, learner: BaseLearner) -> None:
        if learner.step == 0:
            return
        model, num_new = learner.model, len(learner.scenario.get_new_classes(learner.step))
        new_fraction = num_new / (learner.num_old + num_new) if num_new else 1 / (learner.step + 1)
        alpha = self.alpha or math.sqrt(new_fraction)
        blocks = {f'{n}.': m for n, m in model.named_modules() if isinstance(m, RCConv)}
        for block in blocks.values():
            block.shrink_update(alpha)
        for key, value in model.state_dict().items():
            if key in self.previous and not key.startswith(tuple(blocks)):
                old = self.previous[key].to(value)
                value[tuple(map(slice, old.shape))].lerp_(old, 1 - alpha)
        self.previous = {}


def _zero_first_rows(row_count: int, gradient: Tensor) -> Tensor:
    gradient = gradient.clone()
    gradient[:row_count] = 0
    return gradient
