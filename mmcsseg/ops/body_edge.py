"""The body and edge losses of Li et al., ECCV 2020 (https://arxiv.org/abs/2007.10035).

Their targets are built from the labels, on the labels' device, without host synchronization.
A pixel's *relaxed set* holds the labels in its 3x3 window. ``ANY_OLD`` counts as a separate label.
"""

import math
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from .chunked_upsampling import ChunkIndex, compute_chunked_loss, exp_shifted_
from .labels import ANY_OLD, IGNORE, MAX_CLASSES
from .precomputed_gradient import get_accumulation_dtype

_EDGE_RADIUS = 2
_BITS_PER_WORD = 31


def edge_targets(labels: Tensor, num_classes: int) -> Tensor:
    """Mark the pixels within distance 2 of a pixel with a different relaxed set.

    The set is empty outside the image.

    Args:
        labels: (B, H, W) class indices, or 255 to ignore.
        num_classes: An upper bound on the class indices.

    Returns:
        (B, 1, H, W) zeros and ones, in float32.
    """
    _check_labels(labels, num_classes)
    radius, (_, height, width) = _EDGE_RADIUS, labels.shape
    index = labels.to(torch.int32, copy=True).masked_fill_(labels == IGNORE, -1)
    index.masked_fill_(labels == ANY_OLD, num_classes)
    changes = torch.zeros_like(index)
    # Each set is a bit mask, processed one word at a time.
    for start in range(0, num_classes + 1, _BITS_PER_WORD):
        bit = index - start
        in_word = (bit >= 0) & (bit < _BITS_PER_WORD)
        bits = F.pad(in_word.int() << bit.clamp_(0, _BITS_PER_WORD - 1), (1, 1, 1, 1))
        bits = bits[:, :-2] | bits[:, 1:-1] | bits[:, 2:]
        sets = bits[..., :-2] | bits[..., 1:-1] | bits[..., 2:]
        padded = F.pad(sets, (radius,) * 4)
        for y, x in product(range(2 * radius + 1), repeat=2):
            if 0 < math.hypot(y - radius, x - radius) <= radius:
                changes |= sets ^ padded[:, y : y + height, x : x + width]
    return (changes != 0)[:, None].float()


def balanced_edge_loss(
    logits: Tensor,
    labels: Tensor,
    num_classes: int,
    mask_ignored: bool = False,
    align_corners: bool = True,
) -> Tensor:
    """Compute the class-balanced binary cross-entropy against :func:`edge_targets`.

    Edge pixels are weighted by the fraction of non-edge pixels, and vice versa. Non-edge pixels
    labeled ``ANY_OLD`` have no loss, since they may hold unannotated edges between old classes.

    Args:
        logits: (B, 1, h, w), upsampled here to the labels' size.
        labels: (B, H, W) class indices, ``ANY_OLD``, or 255 to ignore.
        num_classes: An upper bound on the class indices.
        mask_ignored: Exclude pixels within distance 2 of an ignored pixel or the image border.
            Otherwise, as published, an ignored region's border is an edge and its interior is not.
        align_corners: As for ``F.interpolate``.

    Returns:
        The scalar mean loss.
    """
    size, dtype = labels.shape[1:], get_accumulation_dtype(logits)
    logits = F.interpolate(logits.to(dtype), size, mode='bilinear', align_corners=align_corners)
    edges = edge_targets(labels, num_classes).to(dtype)
    non_edges = (1 - edges) * (labels != ANY_OLD)[:, None]
    if mask_ignored:
        ignored = F.pad((labels == IGNORE)[:, None].to(dtype), (_EDGE_RADIUS,) * 4, value=1)
        valid = 1 - F.max_pool2d(ignored, 2 * _EDGE_RADIUS + 1, 1)
        edges, non_edges = edges * valid, non_edges * valid
    num_edges = edges.sum()
    edge_fraction = num_edges / (num_edges + non_edges.sum()).clamp_min(1)
    weights = torch.lerp(edges, non_edges, edge_fraction)
    return F.binary_cross_entropy_with_logits(logits, edges, weights)


def relaxed_body_loss(
    logits: Tensor, labels: Tensor, num_old: int = 0, align_corners: bool = True
) -> Tensor:
    """Compute a cross-entropy that accepts any class of a pixel's relaxed set.

    Classes that are rare in an image get a larger weight.

    Args:
        logits: (B, N, h, w), upsampled here to the labels' size.
        labels: (B, H, W) class indices, 255 to ignore, or ``ANY_OLD`` for any old class.
        num_old: The number of leading channels that are old classes.
        align_corners: As for ``F.interpolate``.

    Returns:
        The scalar mean loss.
    """
    _check_labels(labels, logits.shape[1])
    if len(logits) != len(labels):
        raise ValueError(f'logits are for {len(logits)} images, but labels for {len(labels)}')
    labels = labels.byte() if num_old else labels.byte().masked_fill(labels == ANY_OLD, IGNORE)
    size = (labels.shape[1], labels.shape[2])
    members, is_first, is_member = _build_relaxed_sets(labels)
    weights = _compute_pixel_weights(members, is_first, is_member, get_accumulation_dtype(logits))
    overwrite = partial(_overwrite_with_gradient, members, is_member, weights, num_old)
    return compute_chunked_loss(logits, size, align_corners, overwrite)


def _check_labels(labels: Tensor, num_classes: int) -> None:
    if labels.ndim != 3 or not 0 < num_classes <= MAX_CLASSES:
        raise ValueError(
            f'labels must be (B, H, W), of at most {MAX_CLASSES} classes, '
            f'got {tuple(labels.shape)} and {num_classes} classes'
        )


def _build_relaxed_sets(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each window's (B, 9, H, W) labels, a first-occurrence mask, and that without IGNORE."""
    _, height, width = labels.shape
    padded = F.pad(labels, (1, 1, 1, 1), value=IGNORE)
    shifted = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    members = torch.stack(shifted, 1)
    # torch vectorizes uint8 arithmetic but not uint8 comparisons.
    distinct = torch.ones_like(members)
    for offset in range(8):
        later = distinct[:, offset + 1 :]
        torch.minimum(later, members[:, offset + 1 :] ^ members[:, offset, None], out=later)
    return members, distinct.view(torch.bool), distinct.minimum(members ^ IGNORE).view(torch.bool)


def _compute_pixel_weights(
    members: Tensor, is_first: Tensor, is_member: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return each set's mean class weight, divided by 1 + its image's count of non-empty sets."""
    batch, window_size, height, width = members.shape
    # Separate counts per row reduce contention between atomic additions on a GPU.
    counts = members.new_zeros((batch, height, IGNORE + 1), dtype=torch.int32)
    for offset in range(window_size):
        counts.scatter_add_(2, members[:, offset].long(), is_first[:, offset].int())
    class_counts = counts.sum(1, keepdim=True).to(dtype)
    class_weights = (2 - class_counts / class_counts.sum(2, keepdim=True)).expand(-1, height, -1)
    total = class_counts.new_zeros((batch, height, width))
    for offset in range(window_size):
        weights = class_weights.gather(2, members[:, offset].long())
        total.addcmul_(weights, is_member[:, offset].to(dtype))
    sizes = is_member.view(torch.uint8).sum(1, dtype=torch.uint8).to(dtype)
    supervised = sizes.clamp_max(1).sum((1, 2), keepdim=True)
    return (total / (sizes.clamp_min(1) * (supervised + 1) * batch))[:, None]


def _overwrite_with_gradient(
    members: Tensor, is_member: Tensor, weights: Tensor, num_old: int, z: Tensor, index: ChunkIndex
) -> Tensor:
    """Return the weighted sum of a chunk's losses, and overwrite ``z`` with its gradient."""
    members, is_member, weights = members[index], is_member[index], weights[index]
    if num_old:
        is_any_old = members == ANY_OLD
        any_old = is_any_old.any(1, keepdim=True)
        # An old class in the same set as ANY_OLD must count once.
        is_member = is_member & ~is_any_old & ~(any_old & (members < num_old))
    channels, present = (members * is_member).long(), is_member.to(z.dtype)
    inside = z.gather(1, channels)
    maximum = torch.addcmul(inside, 1 - present, z.new_full((), -1e30)).amax(1, keepdim=True)
    inside = inside.sub_(maximum).mul_(present).exp_().mul_(present)
    # A set that is not empty sums to 1 or more.
    sum_inside = inside.sum(1, keepdim=True).clamp_min_(1)
    log_labeled = log_set = maximum + sum_inside.log()

    old, new = z[:, :num_old], z[:, num_old:]
    log_new, sum_new = exp_shifted_(new)
    log_all = log_new
    if num_old:
        log_old, sum_old = exp_shifted_(old)
        log_all = torch.logaddexp(log_old, log_new)
        log_any_old = log_old.masked_fill(~any_old, -torch.inf)
        log_set = torch.logaddexp(log_labeled, log_any_old)
        old *= weights * ((log_old - log_all).exp_() - (log_any_old - log_set).exp_()) / sum_old
    new *= weights * (log_new - log_all).exp_() / sum_new
    z.scatter_add_(1, channels, inside.mul_(-weights * (log_labeled - log_set).exp_() / sum_inside))
    return (weights * (log_all - log_set)).sum()
