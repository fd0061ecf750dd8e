"""Per-class binary cross-entropy, without allocating the upsampled logits."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from .chunked_upsampling import ChunkIndex, compute_chunked_loss
from .constants import get_index_tensor
from .labels import IGNORE
from .precomputed_gradient import get_accumulation_dtype


def sigmoid_loss(
    logits: Tensor,
    labels: Tensor,
    channels: Sequence[int],
    positive_weight: float = 1.0,
    align_corners: bool = False,
) -> Tensor:
    """Compute the binary cross-entropy, summed over ``channels`` and averaged over all pixels.

    Args:
        logits: (B, N, h, w), upsampled here to the labels' size.
        labels: (B, H, W). Every label but a channel's index and ``IGNORE`` is a negative for it.
        channels: The indices of the classes to train.
        positive_weight: The weight of positive pixels.
        align_corners: As for ``F.interpolate``.

    Returns:
        The scalar loss.
    """
    indices = get_index_tensor(channels, labels.device)
    classes = indices.to(labels.dtype).view(-1, 1, 1)

    def overwrite(z: Tensor, index: ChunkIndex) -> Tensor:
        chunk_labels = labels[:, None][index]
        positive = (chunk_labels == classes).to(get_accumulation_dtype(z))
        weight = (positive * (positive_weight - 1) + 1).mul_(chunk_labels != IGNORE)
        loss = F.softplus(z).addcmul_(z, positive, value=-1).mul_(weight).sum()
        z.sigmoid_().sub_(positive).mul_(weight)
        return loss

    selected, size = logits.index_select(1, indices), (labels.shape[1], labels.shape[2])
    return compute_chunked_loss(selected, size, align_corners, overwrite) / labels.numel()
