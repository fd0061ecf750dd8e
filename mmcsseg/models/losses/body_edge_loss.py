"""The auxiliary losses of the body/edge neck."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...ops.precomputed_gradient import get_accumulation_dtype
from .hard_pixel_loss import PUBLISHED_CROP, HardPixelLoss
from .pixel_cross_entropy import PixelCrossEntropy


class BodyEdgeLoss(nn.Module):
    """The relaxed body loss, the balanced edge loss and hard pixel mining on predicted edges.

    Args:
        body_weight: The weight of the body loss.
        edge_weight: The weight of the edge loss.
        gated_weight: The weight of the cross-entropy of the mined pixels.
        gate: The edge probability above which a pixel may be mined.
        threshold: See :class:`HardPixelLoss`.
        min_share: See :class:`HardPixelLoss`.
        mask_ignored: See ``ops.balanced_edge_loss``.
    """

    def __init__(
        self,
        body_weight: float = 1.0,
        edge_weight: float = 20.0,
        gated_weight: float = 1.0,
        gate: float = 0.8,
        threshold: float = 0.7,
        min_share: float = 5_000 / PUBLISHED_CROP,
        mask_ignored: bool = False,
    ) -> None:
        super().__init__()
        self.body_weight, self.edge_weight = body_weight, edge_weight
        self.gate, self.mask_ignored = gate, mask_ignored
        self.gated = HardPixelLoss(threshold, min_share, gated_weight)

    def forward(
        self, cross_entropy: PixelCrossEntropy, body_logits: Tensor, edge_logits: Tensor
    ) -> dict[str, Tensor]:
        """Return the body and edge losses, and defer the mined pixels' weights to ``cross_entropy``.

        Args:
            cross_entropy: The decode head's cross-entropy, with the (B, H, W) labels.
            body_logits, edge_logits: (B, N, h, w) and (B, 1, h, w), upsampled with aligned corners.
        """
        labels, num_old = cross_entropy.labels, cross_entropy.num_old
        edge_logits = edge_logits.to(get_accumulation_dtype(edge_logits))
        size = labels.shape[1:]
        edge_logits = F.interpolate(edge_logits, size, mode='bilinear', align_corners=True)
        on_edge = edge_logits.detach()[:, 0].sigmoid() > self.gate
        weights = self.gated.compute_label_weight(cross_entropy.values.where(on_edge, -torch.inf))
        cross_entropy.deferred_weights.append(weights)
        edge = ops.balanced_edge_loss(edge_logits, labels, body_logits.shape[1], self.mask_ignored)
        return {
            'loss_body': self.body_weight * ops.relaxed_body_loss(body_logits, labels, num_old),
            'loss_edge': self.edge_weight * edge,
        }
