"""Pooled-cube distillation (Zhang et al., CVPR 2022, https://arxiv.org/abs/2203.05402).

With D = teacher² - student², both terms are norms of a linear filter F applied to D. The squared
norm is <D, FᵀF D> and its gradient is 2 FᵀF D, so one product gives both. For a box filter FᵀF
splits into one banded matrix per axis.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from .backend import dispatch
from .filters import WINDOWS, build_box_grams, build_term_weights, compute_weighted_norms
from .precomputed_gradient import (
    allocate_gradient,
    apply_precomputed_gradient,
    get_accumulation_dtype,
)

# Few dense products are faster for small maps and on a GPU; otherwise banded products are.
_MAX_CHUNK_ELEMENTS = {'cpu': 2**16, 'gpu': 2**24}
_MAX_DENSE_SIDE = {'cpu': 64, 'gpu': 512}
_BAND_ROWS = 32


def pooled_cube(student: Tensor, teacher: Tensor, spatial: float, channel: float) -> Tensor:
    """Return ``spatial * pooled_cube_spatial + channel * pooled_cube_channel`` in one pass."""
    check_feature_pair(student, teacher)
    evaluate = partial(dispatch, 'pooled_cube_kernel', evaluate_reference)
    arguments = (teacher.detach(), spatial, channel)
    return apply_precomputed_gradient(student, partial(evaluate, arguments=arguments))


def pooled_cube_spatial(student: Tensor, teacher: Tensor) -> Tensor:
    """Compute the norm of the k x k means of T² - S², for k in 4, 8, ..., 24.

    Windows have stride 1 and k/2 zeros of padding, which count toward the mean.

    Args:
        student, teacher: (B, C, H, W). The teacher gets no gradient.

    Returns:
        The scalar mean over samples and k.
    """
    return pooled_cube(student, teacher, 1.0, 0.0)


def pooled_cube_channel(student: Tensor, teacher: Tensor) -> Tensor:
    """Compute the norm of the means over three adjacent channels of T² - S².

    Args:
        student, teacher: (B, C, H, W). The teacher gets no gradient.

    Returns:
        The scalar mean over samples.
    """
    return pooled_cube(student, teacher, 0.0, 1.0)


def check_feature_pair(student: Tensor, teacher: Tensor) -> None:
    """Raise ``ValueError`` unless ``student`` and ``teacher`` have the same (B, C, H, W) shape."""
    if student.ndim != 4 or student.shape != teacher.shape:
        raise ValueError(
            'student and teacher must be (B, C, H, W) maps of one shape, '
            f'got {tuple(student.shape)} and {tuple(teacher.shape)}'
        )


def evaluate_reference(
    student: Tensor, needs_gradient: bool, teacher: Tensor, spatial: float, channel: float
) -> tuple[Tensor, Tensor | None]:
    """Compute the loss and its gradient in plain torch, a few samples at a time."""
    batch, channels, height, width = student.shape
    dtype, device = get_accumulation_dtype(student), student.device
    backend, size = 'cpu' if student.is_cpu else 'gpu', channels * height * width
    dense = size <= _MAX_CHUNK_ELEMENTS[backend] and max(height, width) <= _MAX_DENSE_SIDE[backend]
    sample_count = min(batch, _MAX_CHUNK_ELEMENTS[backend] // size) if dense else 1
    row_grams, column_grams = (
        build_box_grams(height, dtype, device),
        build_box_grams(width, dtype, device),
    )
    window_count = len(WINDOWS) if spatial or not channel else 0
    weights = build_term_weights(spatial / batch, channel / batch, dtype, device)
    weights = weights[len(WINDOWS) - window_count : None if channel else len(WINDOWS)]

    losses = []
    gradient = allocate_gradient(student) if needs_gradient else None
    # As (H, C, W), filtering along either axis is one plain matrix product.
    workspace = _allocate_workspace(
        (sample_count, len(weights) + 3, height, channels, width), dtype, device
    )
    for start in range(0, batch, sample_count):
        samples, maps = slice(start, start + sample_count), workspace[: batch - start]
        (s, difference, scratch), filtered = maps[:, :3].unbind(1), maps[:, 3:]
        s.copy_(student[samples].transpose(1, 2))
        difference.copy_(teacher[samples].transpose(1, 2))
        torch.add(difference, s, out=scratch)
        difference.sub_(s).mul_(scratch)

        if window_count and dense:
            row_filtered = row_grams.flatten(0, 1) @ difference.flatten(2)
            row_filtered = row_filtered.view(len(s), window_count, -1, width)
            filtered[:, :window_count].flatten(2, 3).copy_(row_filtered @ column_grams)
        else:
            for index, window in enumerate(WINDOWS[:window_count]):
                rows, columns, out = row_grams[index], column_grams[index], filtered[0, index]
                _multiply_banded(
                    rows, difference.view(height, -1), scratch.view(height, -1), window
                )
                _multiply_banded(columns, scratch.view(-1, width).T, out.view(-1, width).T, window)
        if channel:
            _sum_neighbors(_sum_neighbors(difference, scratch), filtered[:, -1])

        filtered = filtered.flatten(2)
        squared_norms = _compute_dot_products(filtered, difference.flatten(1))
        loss, factors = compute_weighted_norms(squared_norms, weights)
        losses.append(loss)
        if gradient is not None:
            torch.bmm(factors[:, None], filtered, out=scratch.view(len(s), 1, -1))
            gradient[samples] = scratch.mul_(s).transpose(1, 2)
    return sum(losses[1:], losses[0]), gradient


def _allocate_workspace(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != 'cpu':
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy requests huge pages. With small pages, the page faults take as long as the arithmetic.
    return torch.from_numpy(np.empty(shape, f'f{dtype.itemsize}'))


def _compute_dot_products(filtered: Tensor, difference: Tensor) -> Tensor:
    if not filtered.is_cpu:
        return torch.linalg.vecdot(filtered, difference[:, None])
    # A CPU's matrix product needs no temporary, but one long float32 sum loses three digits.
    chunks = zip(filtered.split(2**16, 2), difference[..., None].split(2**16, 1), strict=True)
    return torch.cat([a @ b for a, b in chunks], 2).sum(2)


def _multiply_banded(gram: Tensor, x: Tensor, out: Tensor, window: int) -> None:
    for start in range(0, len(x), _BAND_ROWS):
        rows = slice(start, start + _BAND_ROWS)
        band = slice(max(0, start - window + 1), start + _BAND_ROWS + window - 1)
        torch.mm(gram[rows, band], x[band], out=out[rows])


def _sum_neighbors(x: Tensor, out: Tensor) -> Tensor:
    torch.add(x[:, :, 1:], x[:, :, :-1], out=out[:, :, 1:])
    out[:, :, 0] = x[:, :, 0]
    out[:, :, :-1] += x[:, :, 1:]
    return out
