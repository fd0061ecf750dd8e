"""PLOP's Local POD (Douillard et al., CVPR 2021, https://arxiv.org/abs/2011.11390)."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from .pooled_cube import check_feature_pair
from .precomputed_gradient import (
    allocate_gradient,
    apply_precomputed_gradient,
    get_accumulation_dtype,
)

SCALES = (1, 2, 4)
_MAX_CHUNK_ELEMENTS = {'cpu': 2**18, 'gpu': 2**27}


def local_pod(student: Tensor, teacher: Tensor) -> Tensor:
    """Compute the distance between the row and column means of two squared maps.

    The means are taken in each region of a 1x1, 2x2 and 4x4 grid. Regions of an s x s grid are
    floor(H / s) by floor(W / s), and a grid that is finer than the map is skipped.

    Args:
        student, teacher: (B, C, H, W). The teacher gets no gradient.

    Returns:
        The scalar mean over the batch.
    """
    check_feature_pair(student, teacher)
    evaluate = partial(_compute_loss_and_gradient, teacher=teacher.detach())
    return apply_precomputed_gradient(student, evaluate)


def _compute_loss_and_gradient(
    student: Tensor, needs_gradient: bool, teacher: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Means are linear, so T² − S² is pooled once, by one small matrix along each axis."""
    batch, _, height, width = student.shape
    dtype = get_accumulation_dtype(student)
    scales = tuple(s for s in SCALES if s <= min(height, width))
    row_pooling, row_mask = _build_pooling_matrix(height, scales, dtype, student.device)
    column_pooling, column_mask = _build_pooling_matrix(width, scales, dtype, student.device)
    gradient = allocate_gradient(student) if needs_gradient else None
    total = student.new_zeros((), dtype=dtype)
    max_elements = _MAX_CHUNK_ELEMENTS['cpu' if student.is_cpu else 'gpu']
    sample_count = max(1, max_elements // student[0].numel())
    for start in range(0, batch, sample_count):
        samples = slice(start, start + sample_count)
        s, t = (x[samples].permute(0, 2, 3, 1).to(dtype).contiguous() for x in (student, teacher))
        difference = (t - s).mul_(t + s)  # Exactly 0 where t == s, unlike a fused T² − S².
        rows = (column_pooling @ difference).mul_(row_mask.T[:, :, None])
        columns = (row_pooling @ difference.flatten(2)).unflatten(2, s.shape[2:])
        columns *= column_mask[:, :, None]
        norms = (rows.square().sum((1, 2, 3)) + columns.square().sum((1, 2, 3))).sqrt()
        total += norms.sum()
        if gradient is not None:
            factor = torch.where(norms > 0, -2 / batch / norms, 0).view(-1, 1, 1, 1)
            unpooled = torch.matmul(column_pooling.T, rows.mul_(factor), out=difference)
            unpooling = row_pooling.T.expand(len(s), -1, -1)
            unpooled.flatten(2).baddbmm_(unpooling, (columns * factor).flatten(2))
            gradient[samples] = unpooled.mul_(s).permute(0, 3, 1, 2)
    return total / batch, gradient


@lru_cache(maxsize=64)
def _build_pooling_matrix(
    length: int, scales: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return two (regions, length) matrices: each region's mean, and a mask of its grid's extent."""
    indices = torch.arange(length, device=device)
    regions = [(s, length // s, index) for s in scales for index in range(s)]
    means = torch.stack([(indices // side == index).to(dtype) / side for _, side, index in regions])
    return means, torch.stack([indices < s * side for s, side, _ in regions]).to(dtype)
