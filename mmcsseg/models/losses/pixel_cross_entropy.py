"""One batch's pixel cross-entropy, computed once for all the losses that weight it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mmseg.models import CrossEntropyLoss
from torch import Tensor, nn

from ...ops import IGNORE, PixelTargets, compute_pixel_cross_entropies
from .hard_pixel_loss import HardPixelLoss


@dataclass
class PixelCrossEntropy:
    """The cross-entropy of a head's logits.

    Attributes:
        logits: (B, N, h, w), before upsampling.
        labels: (B, H, W) class indices, ``IGNORE``, or ``ANY_OLD`` for any old class.
        num_old: The number of leading channels that are old classes.
        align_corners: How the head upsamples its logits.
        deferred_weights: Pixel weights of further losses, which the next :meth:`take_targets` adds.
    """

    logits: Tensor
    labels: Tensor
    num_old: int
    align_corners: bool
    deferred_weights: list[Tensor] = field(default_factory=list)

    @cached_property
    def values(self) -> Tensor:
        """(B, H, W): each pixel's cross-entropy, without a gradient."""
        return compute_pixel_cross_entropies(
            self.logits, self.labels, self.num_old, self.align_corners
        )

    def take_targets(self, loss: Any = None, factor: Tensor | float = 1.0) -> PixelTargets:
        """Return the targets for ``ops.pixel_loss``, and clear the deferred weights.

        Args:
            loss: A head's ``loss_decode`` for which :func:`is_cross_entropy` holds, or None for
                the deferred weights alone.
            factor: A further weight on that loss, which broadcasts to the labels.
        """
        weight = sum(self.deferred_weights, self._get_weight(loss) * factor)
        self.deferred_weights.clear()
        size = (self.labels.shape[1], self.labels.shape[2])
        return PixelTargets(
            size, self.num_old, self.labels, weight, align_corners=self.align_corners
        )

    def _get_weight(self, loss: Any) -> Tensor | float:
        loss = loss[0] if isinstance(loss, nn.ModuleList) else loss
        if loss is None:
            return 0.0
        if isinstance(loss, HardPixelLoss):
            return loss.compute_label_weight(self.values)
        if loss.avg_non_ignore:
            valid_count = (self.labels != IGNORE).sum().clamp_min(1)
            return loss.loss_weight * self.labels.numel() / valid_count
        return loss.loss_weight


def is_cross_entropy(loss: nn.Module) -> bool:
    """Whether ``loss`` is a weighted mean of the softmax cross-entropy."""
    if type(loss) is CrossEntropyLoss:
        return not (loss.use_sigmoid or loss.use_mask) and loss.reduction == 'mean'
    return type(loss) is HardPixelLoss
