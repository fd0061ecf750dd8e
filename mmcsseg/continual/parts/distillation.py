"""Parts that distill the teacher's intermediate features, after step 0."""

from typing import TypeAlias

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor

from ...models import PooledCubeLoss
from ...models.losses.pooled_cube_loss import compute_class_ratio_factor, remove_new_classes
from ...models.utils.feature_extractor import BEFORE_ACTIVATION, HEAD_FEATURES
from ...ops import local_pod
from ...utils.errors import InputError
from ...utils.validation import NonEmpty, NonNegativeFloat
from ..context import BaseLearner
from ..part import Batch, Outputs, Part

Taps: TypeAlias = str | NonEmpty[str]


class Distillation(Part):
    """Base class of the parts that compare the student's features with the teacher's.

    Args:
        taps: Module names or patterns whose outputs are compared; ``'features'`` is the classifier's input.
    """

    needs_teacher = True
    requires = ('gradients',)
    step_0 = None

    def __init__(self, taps: Taps) -> None:
        super().__init__()
        self.taps = (taps,) if isinstance(taps, str) else tuple(taps)

    def compare(
        self, learner: BaseLearner, student: list[Tensor], teacher: list[Tensor]
    ) -> dict[str, Tensor]:
        """Return the losses. Each list holds the (B, C, h, w) maps at ``taps``, then the logits."""
        raise NotImplementedError

    def losses(self, learner: BaseLearner, batch: Batch) -> dict[str, Tensor]:
        # Gathered at step 0 too, so that an invalid name in `taps` fails on the first batch.
        student = self._get_maps(batch.student)
        if batch.teacher is None:
            return {}
        return self.compare(learner, student, self._get_maps(batch.teacher))

    def _get_maps(self, outputs: Outputs) -> list[Tensor]:
        for name in self.taps:
            if not outputs.taps[name] or any(tap.ndim != 4 for tap in outputs.taps[name]):
                raise InputError(f'taps names {name!r}, which gives no (B, C, H, W) feature map.')
        return [*(tap for name in self.taps for tap in outputs.taps[name]), outputs.logits]


@MODELS.register_module()
class PooledCubeDistillation(Distillation):
    """RCIL's pooled cube distillation.

    Args:
        taps: Module names or patterns whose outputs are compared; ``'features'`` is the classifier's input.
        **weights: The arguments of :class:`PooledCubeLoss`.
    """

    def __init__(
        self, taps: Taps = ('backbone', HEAD_FEATURES), **weights: NonNegativeFloat
    ) -> None:
        super().__init__(taps)
        self.loss = PooledCubeLoss(**weights)

    def compare(
        self, learner: BaseLearner, student: list[Tensor], teacher: list[Tensor]
    ) -> dict[str, Tensor]:
        return {'loss_cube': self.loss(student, teacher, learner.has_background)}


@MODELS.register_module()
class LocalPOD(Distillation):
    """PLOP's local POD distillation. The defaults are the published ones for ResNet-101 on VOC.

    Args:
        taps: Module names or patterns whose outputs are compared; ``'features'`` is the classifier's input.
        weight: The loss weight of each feature map.
        last_weight: The loss weight of the logits.
    """

    def __init__(
        self,
        taps: Taps = (f'backbone{BEFORE_ACTIVATION}', HEAD_FEATURES),
        weight: NonNegativeFloat = 1e-2,
        last_weight: NonNegativeFloat = 5e-4,
    ) -> None:
        super().__init__(taps)
        self.weight, self.last_weight = weight, last_weight

    def compare(
        self, learner: BaseLearner, student: list[Tensor], teacher: list[Tensor]
    ) -> dict[str, Tensor]:
        num_old = teacher[-1].shape[1]
        maps = [*student[:-1], remove_new_classes(student[-1], num_old, learner.has_background)]
        *features, logits = map(local_pod, maps, teacher)
        total = self.weight * torch.stack(features).sum() + self.last_weight * logits
        factor = compute_class_ratio_factor(student[-1].shape[1], num_old)
        return {'loss_pod': total * factor / len(maps)}


@MODELS.register_module()
class FeatureDistillation(Distillation):
    """ILT's feature distillation (Michieli and Zanuttigh, 2019): a mean squared error.

    Args:
        taps: Module names or patterns. Only the last map that they output is compared.
        weight: The loss weight.
    """

    def __init__(self, taps: Taps = ('backbone',), weight: NonNegativeFloat = 100.0) -> None:
        super().__init__(taps)
        self.weight = weight

    def compare(
        self, learner: BaseLearner, student: list[Tensor], teacher: list[Tensor]
    ) -> dict[str, Tensor]:
        return {'loss_features': self.weight * F.mse_loss(student[-2].float(), teacher[-2].float())}
