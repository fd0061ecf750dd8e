"""Online hard pixel mining, as weights for :func:`pixel_loss`, without host synchronization."""

import math

import torch
from torch import Tensor

from .chunked_upsampling import exp_shifted_, iterate_chunks
from .labels import ANY_OLD, IGNORE
from .precomputed_gradient import get_accumulation_dtype


@torch.no_grad()
def compute_pixel_cross_entropies(
    logits: Tensor, labels: Tensor, num_old: int = 0, align_corners: bool = False
) -> Tensor:
    """Compute each pixel's cross-entropy, without a gradient.

    Args:
        logits: (B, N, h, w), upsampled here to the labels' size.
        labels: (B, H, W) class indices, ``IGNORE``, or ``ANY_OLD`` for any old class.
        num_old: The number of leading channels that are old classes.
        align_corners: As for ``F.interpolate``.

    Returns:
        (B, H, W) values, with minus infinity at ignored pixels.
    """
    size, labels = (labels.shape[1], labels.shape[2]), labels[:, None]
    labeled = (labels != IGNORE) & (labels != ANY_OLD)
    any_old = (labels == ANY_OLD) & (num_old > 0)
    channels = labels * labeled
    entropies = logits.new_empty(labels.shape, dtype=get_accumulation_dtype(logits))
    with torch.autocast(logits.device.type, enabled=False):
        for index, z, *_ in iterate_chunks(logits, size, align_corners):
            target = z.gather(1, channels[index].long())
            total, _ = exp_shifted_(z[:, num_old:])
            if num_old:
                old, _ = exp_shifted_(z[:, :num_old])
                target = torch.where(any_old[index], old, target)
                total = torch.logaddexp(old, total)
            entropies[index] = total - target
    return entropies.masked_fill_(~(labeled | any_old), -torch.inf)[:, 0]


def compute_hard_pixel_weights(entropies: Tensor, min_kept: int, threshold: float = 0.7) -> Tensor:
    """Compute the ``label_weight`` that averages the cross-entropy over the batch's hard pixels.

    Args:
        entropies: (B, H, W), from :func:`compute_pixel_cross_entropies`.
        min_kept: This many pixels with the largest cross-entropy are always hard.
        threshold: A pixel is also hard if its target class has at most this probability.

    Returns:
        (B, H, W) weights, all zero if no pixel is labeled.
    """
    count = min(max(1, min_kept), entropies.numel())
    largest = entropies.flatten().topk(count, sorted=False).values
    min_entropy = largest.min().clamp(torch.finfo(entropies.dtype).min, -math.log(threshold))
    kept = (entropies >= min_entropy).to(entropies.dtype)
    return kept.mul_(kept.numel() / kept.sum().clamp_min(1))
