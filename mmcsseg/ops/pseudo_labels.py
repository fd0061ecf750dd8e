"""PLOP's pseudo-labels: the teacher's prediction, where its entropy is below the class's median."""

import math

import torch
from torch import Tensor

from .chunked_upsampling import iterate_chunks
from .labels import IGNORE
from .precomputed_gradient import get_accumulation_dtype

BINS = 100
_MIN_THRESHOLD = 0.001


def predict_with_uncertainty(
    teacher: Tensor, size: tuple[int, int], num_classes: int, align_corners: bool = False
) -> tuple[Tensor, Tensor]:
    """Predict each pixel's class and uncertainty.

    Args:
        teacher: (B, num_old, h, w) logits.
        size, align_corners: As for ``F.interpolate``.
        num_classes: The student's number of classes, old and new.

    Returns:
        The (B, H, W) class indices, and the (B, H, W) entropy, normalized as in PLOP.
    """
    num_old = teacher.shape[1]
    prediction = teacher.new_empty((len(teacher), 1, *size), dtype=torch.uint8)
    entropy = torch.empty_like(prediction, dtype=get_accumulation_dtype(teacher))
    classes = torch.arange(num_old, dtype=entropy.dtype, device=entropy.device).view(-1, 1, 1)
    for index, z, *_ in iterate_chunks(teacher, size, align_corners):
        z = z.sub_(z.amax(1, keepdim=True))
        exponentials = z.exp()
        total = exponentials.sum(1, keepdim=True)
        entropy[index] = total.log() - exponentials.mul_(z).sum(1, keepdim=True) / total
        # Several times as fast as argmax across channels: only a maximum has a sign of 0.
        prediction[index] = torch.add(classes, z.sign_(), alpha=num_old).amax(1, keepdim=True)
    scale = num_old * math.log(max(2, num_old)) * math.log(max(2, num_classes))
    return prediction[:, 0], entropy[:, 0].div_(scale)


def compute_uncertainty_histogram(
    prediction: Tensor, uncertainty: Tensor, mask: Tensor, num_old: int
) -> Tensor:
    """Count the pixels in ``mask`` by predicted class and uncertainty bin, as (num_old, BINS)."""
    bins = (uncertainty * BINS).int().clamp_(0, BINS - 1).add_(prediction, alpha=BINS)
    size = num_old * BINS
    return bins.masked_fill_(~mask, size).flatten().bincount(minlength=size)[:size].view(-1, BINS)


def compute_median_thresholds(histogram: Tensor) -> Tensor:
    """Return each class's median uncertainty. PLOP's code sums bin indices instead of counts."""
    cumulative = histogram.cumsum(1).double()
    half = cumulative[:, -1:] / 2
    median_bin = (cumulative < half).sum(1, keepdim=True)
    count = histogram.gather(1, median_bin)
    fraction = (half - cumulative.gather(1, median_bin) + count) / count.clamp_min(1)
    return ((median_bin + fraction) / BINS).clamp_min(_MIN_THRESHOLD)[:, 0]


def assign_pseudo_labels(
    labels: Tensor, unknown: Tensor, prediction: Tensor, uncertainty: Tensor, thresholds: Tensor
) -> tuple[Tensor, Tensor]:
    """Label the ``unknown`` pixels with their ``prediction`` if it is confident, else ``IGNORE``.

    Args:
        labels, unknown, prediction, uncertainty: (B, H, W) each; ``unknown`` is a boolean mask.
        thresholds: (num_old,) uncertainty below which a prediction of each class is accepted.

    Returns:
        The new labels, and the (B,) ratio of accepted to unknown pixels.
    """
    accepted = unknown & (uncertainty < thresholds.to(uncertainty)[prediction.int()])
    ratio = accepted.count_nonzero((1, 2)) / (unknown.count_nonzero((1, 2)) + 1e-6)
    return torch.where(accepted, prediction, labels.masked_fill(unknown, IGNORE)), ratio
