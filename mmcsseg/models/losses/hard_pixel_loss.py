"""Cross-entropy on the hard pixels of a batch."""

from mmseg.registry import MODELS
from torch import Tensor, nn

from ... import ops
from ...utils.errors import InputError

PUBLISHED_CROP = 832 * 832


@MODELS.register_module()
class HardPixelLoss(nn.Module):
    """The body/edge paper's final loss, as a head's ``loss_decode``.

    mmseg's ``OhemCrossEntropy`` and ``OHEMPixelSampler`` choose and average pixels differently.

    Args:
        threshold: A pixel is hard if its target class has at most this probability.
        min_share: This fraction of the batch's pixels, those with the largest loss, is always hard.
        loss_weight: The weight of the loss.
        loss_name: The key under which mmseg logs the loss.
    """

    def __init__(
        self,
        threshold: float = 0.7,
        min_share: float = 10_000 / PUBLISHED_CROP,
        loss_weight: float = 1.0,
        loss_name: str = 'loss_hard_pixels',
    ) -> None:
        super().__init__()
        if not (0 < threshold <= 1 and 0 <= min_share <= 1):
            raise InputError(
                'HardPixelLoss needs a threshold and a min_share between 0 and 1, not '
                f'threshold={threshold} and min_share={min_share}.'
            )
        self.threshold, self.min_share = threshold, min_share
        self.loss_weight, self.loss_name = loss_weight, loss_name

    def compute_label_weight(self, entropies: Tensor) -> Tensor:
        """Return (B, H, W) weights for the result of ``ops.compute_pixel_cross_entropies``."""
        min_kept = round(self.min_share * entropies.numel())
        weights = ops.compute_hard_pixel_weights(entropies, min_kept, self.threshold)
        return weights.mul_(self.loss_weight)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = ops.IGNORE,
    ) -> Tensor:
        """Return the loss of (B, N, H, W) logits and (B, H, W) labels, with a sampler's ``weight``."""
        if logits.shape[1] == 1:
            raise InputError('HardPixelLoss needs one output per class: remove out_channels=1.')
        labels = labels.masked_fill(labels == ignore_index, ops.IGNORE)
        weights = self.compute_label_weight(ops.compute_pixel_cross_entropies(logits, labels))
        weights = weights if weight is None else weights * weight
        size = (labels.shape[1], labels.shape[2])
        return ops.pixel_loss(logits, ops.PixelTargets(size, 0, labels, weights))
