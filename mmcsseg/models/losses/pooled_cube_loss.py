"""RCIL's pooled-cube distillation over a list of feature maps."""

import math
from collections.abc import Sequence

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...ops import pooled_cube


@MODELS.register_module()
class PooledCubeLoss(nn.Module):
    """Pooled-cube distillation. The defaults are the published ones for ResNet-101 on VOC.

    Args:
        spatial_weight: The spatial term's weight on every feature map.
        spatial_last_weight: Its weight on the logits.
        channel_weight: The channel term's weight on every feature map but the last.
        channel_last_weight: Its weight on the last feature map. The logits have no channel term.
        loss_weight: The weight of the total.
    """

    def __init__(
        self,
        spatial_weight: float = 1e-2,
        spatial_last_weight: float = 5e-4,
        channel_weight: float = 1e-2,
        channel_last_weight: float = 5e-4,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.spatial_weight = spatial_weight
        self.spatial_last_weight = spatial_last_weight
        self.channel_weight = channel_weight
        self.channel_last_weight = channel_last_weight
        self.loss_weight = loss_weight

    def forward(
        self, student: Sequence[Tensor], teacher: Sequence[Tensor], background: bool = True
    ) -> Tensor:
        """Return the scalar loss.

        Args:
            student, teacher: (B, C, H, W) feature maps, followed by the low-resolution logits.
            background: Whether channel 0 is a background, to which the student's new logits are
                added. Otherwise they are dropped.
        """
        if len(student) != len(teacher) or len(student) < 2:
            raise ValueError(
                'student and teacher must each list the same feature maps and then their logits, '
                f'got {len(student)} and {len(teacher)} tensors'
            )
        num_maps, num_classes, num_old = len(student), student[-1].shape[1], teacher[-1].shape[1]
        logits = remove_new_classes(student[-1], num_old, background)

        spatial = [self.spatial_weight] * (num_maps - 1) + [self.spatial_last_weight]
        channel = [self.channel_weight] * (num_maps - 2) + [self.channel_last_weight, 0.0]
        terms = [
            pooled_cube(s, t, a / num_maps, b / (num_maps - 1))
            for s, t, a, b in zip([*student[:-1], logits], teacher, spatial, channel, strict=True)
        ]
        factor = self.loss_weight * compute_class_ratio_factor(num_classes, num_old)
        return torch.stack(terms).sum() * factor


def remove_new_classes(logits: Tensor, num_old: int, background: bool) -> Tensor:
    """Return the first ``num_old`` channels, with the new ones added to channel 0 if ``background``."""
    old, new = logits[:, :num_old], logits[:, num_old:]
    return torch.cat([old[:, :1] + new.sum(1, keepdim=True), old[:, 1:]], 1) if background else old


def compute_class_ratio_factor(num_classes: int, num_old: int) -> float:
    """Return PLOP's and RCIL's distillation factor, sqrt(all classes / new classes)."""
    return math.sqrt(num_classes / (num_classes - num_old)) if num_classes > num_old else 1.0
