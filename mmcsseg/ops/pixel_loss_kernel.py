"""The Triton kernel for :mod:`pixel_loss`.

A program owns one cell: the pixels that lie between the same four low-resolution logits. It interpolates
them in registers, and sums the gradient for its four corners. There are no atomics, so results
are reproducible.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .filters import build_interpolation_matrix
from .labels import ANY_OLD, IGNORE, PixelTargets

_ANY_OLD, _IGNORE = tl.constexpr(ANY_OLD), tl.constexpr(IGNORE)
# Far below any logit, yet finite, so that an empty group of channels gives no NaN.
_ABSENT = tl.constexpr(-1e30)
# Eight values for each thread of one warp is the most that does not spill registers.
_TILE_ELEMENTS = 256


def get_specialization(logits: Tensor, targets: PixelTargets) -> Hashable | None:
    """What the compiled kernel depends on; None for an unsupported input.

    A cell needs several pixels to amortize its set-up, and offsets into the logits are 32-bit.
    """
    if targets.size[1] < 4 * logits.shape[3] or logits.numel() >= 2**29:
        return None
    tensors = (targets.labels, targets.teacher)
    return *_get_constants(logits, targets).values(), *(x is not None and x.dtype for x in tensors)


def select_first_sample(targets: PixelTargets) -> tuple[PixelTargets]:
    """The arguments of :func:`evaluate` for the first sample alone."""
    batched = {k: v[:1] for k, v in vars(targets).items() if isinstance(v, Tensor) and v.ndim > 2}
    return (replace(targets, **batched),)  # type: ignore[arg-type]


def _get_constants(logits: Tensor, targets: PixelTargets) -> dict[str, int]:
    block = max(2, triton.next_power_of_2(logits.shape[1]))
    cell_width = triton.next_power_of_2(targets.size[1] // logits.shape[3])
    return {
        'LABELS': targets.labels is not None,
        'DISTILL': targets.teacher is not None,
        'SPARE': targets.spare_new and targets.labels is not None,
        'MERGED': targets.unbiased and logits.shape[1] > targets.num_old,
        'PIXELS': min(16, _TILE_ELEMENTS // block, cell_width),
        'BLOCK': block,
        'num_warps': 1,
    }


def evaluate(
    logits: Tensor, needs_gradient: bool, targets: PixelTargets
) -> tuple[Tensor, Tensor | None]:
    """The loss and its gradient."""
    batch, channels, height, width = logits.shape
    student = logits.contiguous()
    teacher = student if targets.teacher is None else targets.teacher.detach().contiguous()
    labels = student if targets.labels is None else targets.labels.contiguous()
    rows = _compute_cell_bounds(height, targets.size[0], targets.align_corners, logits.device)
    columns = _compute_cell_bounds(width, targets.size[1], targets.align_corners, logits.device)
    losses = logits.new_empty((batch, height, width), dtype=torch.float32)
    corners = logits.new_empty((batch, height, width, 4, channels), dtype=torch.float32)
    weights = targets.expand_label_weight(logits)
    _compute_cell_losses[(batch * height * width,)](
        student, teacher, labels, weights, *weights.stride(), *rows, *columns,
        losses, corners, height, width, *targets.size, channels, targets.num_old,
        float(targets.distill_weight) / max(1, targets.num_old),
        **_get_constants(logits, targets),
    )  # fmt: skip
    pixels = batch * targets.size[0] * targets.size[1]
    if not needs_gradient:
        return losses.sum() / pixels, None
    # The last row and column of cells give no weight to corners beyond the map.
    gradient = corners[..., 0, :] / pixels
    gradient[:, :, 1:].add_(corners[:, :, :-1, 1], alpha=1 / pixels)
    gradient[:, 1:].add_(corners[:, :-1, :, 2], alpha=1 / pixels)
    gradient[:, 1:, 1:].add_(corners[:, :-1, :-1, 3], alpha=1 / pixels)
    return losses.sum() / pixels, gradient.permute(0, 3, 1, 2)


@lru_cache(maxsize=64)
def _compute_cell_bounds(
    source_length: int, length: int, align_corners: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Along one axis: the pixel at which each cell starts, and each pixel's weight on its far corner."""
    matrix = build_interpolation_matrix(source_length, length, align_corners, torch.float32, device)
    near = (matrix > 0).int().argmax(1)
    starts = torch.searchsorted(near, torch.arange(source_length + 1, device=device))
    return starts.int(), (1 - matrix.gather(1, near[:, None])[:, 0]) * (near < source_length - 1)


@triton.jit
def _load_edge(logits, offset, right, channels, plane, c, across):
    """The logits along the upper or lower edge of a cell, at the horizontal weights ``across``."""
    # A load of the full shape with a run-time stride makes Triton spread pixels over a warp's
    # threads. With channels spread over them, shuffles and repeated scalar work would dominate.
    first = logits + offset + c * plane + tl.zeros(across.shape, tl.int32)
    left = tl.load(first, c < channels, 0.0).to(tl.float32)
    return left + across * (tl.load(first + right, c < channels, 0.0).to(tl.float32) - left)


@triton.jit
def _max_over(z, group):
    return tl.max(tl.where(group, z, _ABSENT), 0, keep_dims=True)


@triton.jit
def _sum_over(x, group):
    return tl.sum(tl.where(group, x, 0.0), 0, keep_dims=True)


@triton.jit
def _log_add_exp(a, b):
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


# One binary serves every image size, and its tensor layout does not follow the loads' alignment.
@triton.jit(do_not_specialize=list(range(20)))
def _compute_cell_losses(
    student, teacher, labels, weights, weights_sample, weights_row, weights_column,
    row_starts, row_weights, column_starts, column_weights,
    losses, corners, height, width, full_height, full_width, channels, num_old, distill_weight,
    LABELS: tl.constexpr, DISTILL: tl.constexpr, MERGED: tl.constexpr, SPARE: tl.constexpr,
    PIXELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0)
    sample, row, column = cell // (height * width), cell // width % height, cell % width
    right, below = tl.minimum(width - 1 - column, 1), tl.minimum(height - 1 - row, 1) * width
    c, plane = tl.arange(0, BLOCK)[:, None], height * width
    student += sample * channels * plane + cell % plane
    teacher += sample * num_old * plane + cell % plane
    old, new = c < num_old, (c >= num_old) & (c < channels)
    weights += sample.to(tl.int64) * weights_sample
    top, bottom = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    end = tl.load(column_starts + column + 1)

    cell_loss = tl.zeros((BLOCK, PIXELS), tl.float32)
    g00, g01 = tl.zeros((BLOCK, 1), tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    g10, g11 = tl.zeros((BLOCK, 1), tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    for start in range(tl.load(column_starts + column), end, PIXELS):
        x = start + tl.arange(0, PIXELS)[None, :]
        across = tl.load(column_weights + x, x < end, 0.0)
        z_top = _load_edge(student, 0, right, channels, plane, c, across)
        z_slope = _load_edge(student, below, right, channels, plane, c, across) - z_top
        if DISTILL:
            t_top = _load_edge(teacher, 0, right, num_old, plane, c, across)
            t_slope = _load_edge(teacher, below, right, num_old, plane, c, across) - t_top
            t_top = tl.where(old, t_top, _ABSENT)
        upper, lower = tl.zeros((BLOCK, PIXELS), tl.float32), tl.zeros((BLOCK, PIXELS), tl.float32)
        for y in range(top, bottom):
            down = tl.load(row_weights + y)
            z = z_top + down * z_slope
            # The same steps, under the same names, as in the reference implementation.
            peak_old, peak_new = _max_over(z, old), _max_over(z, new)
            e = tl.exp(tl.where(c < channels, z - tl.where(old, peak_old, peak_new), _ABSENT))
            sum_old, sum_new = (
                tl.maximum(_sum_over(e, old), 1.0),
                tl.maximum(_sum_over(e, new), 1.0),
            )
            log_old, log_new = peak_old + tl.log(sum_old), peak_new + tl.log(sum_new)
            log_all = _log_add_exp(log_old, log_new)

            loss = tl.zeros((1, PIXELS), tl.float32)
            on_all, on_old, on_new, on_background = loss, loss, loss, loss
            target = tl.zeros((BLOCK, PIXELS), tl.float32)
            if LABELS:
                line = (sample * full_height + y).to(tl.int64) * full_width
                label = tl.load(labels + line + x, x < end, _IGNORE).to(tl.int32)
                label_weight = tl.load(weights + y * weights_row + x * weights_column, x < end, 0.0)
                any_old = tl.where((label == _ANY_OLD) & (num_old > 0), label_weight, 0.0)
                is_named = tl.where((label != _ANY_OLD) & (label != _IGNORE), label_weight, 0.0)
                on_all += is_named + any_old
                on_old -= any_old
                target += tl.where(c == label, is_named, 0.0)
            if DISTILL:
                t = t_top + down * t_slope
                q = tl.exp(t - tl.max(t, 0, keep_dims=True))
                weight = distill_weight
                if SPARE:
                    weight = tl.where((label >= num_old) & (label < channels), 0.0, distill_weight)
                q *= weight / tl.sum(q, 0, keep_dims=True)
                if MERGED:
                    background, q_background = _sum_over(z, c == 0), _sum_over(q, c == 0)
                    log_merged = _log_add_exp(background, log_new)
                    loss -= q_background * log_merged
                    on_all += weight
                    on_new -= q_background * tl.exp(log_new - log_merged)
                    on_background = q_background * tl.exp(background - log_merged)
                    target += tl.where(c == 0, 0.0, q)
                else:
                    on_old += weight
                    target += q
            loss += on_all * log_all + on_old * log_old
            cell_loss += tl.where(x < end, tl.where(c == 0, loss, 0.0) - target * z, 0.0)

            on_old = (on_old + on_all * tl.exp(log_old - log_all)) / sum_old
            on_new = (on_new + on_all * tl.exp(log_new - log_all)) / sum_new
            gradient = (
                e * tl.where(old, on_old, on_new) - target - tl.where(c == 0, on_background, 0.0)
            )
            upper += (1 - down) * gradient
            lower += down * gradient
        near = tl.where(x < end, 1 - across, 0.0)
        g00 += tl.sum(upper * near, 1, keep_dims=True)
        g01 += tl.sum(upper * across, 1, keep_dims=True)
        g10 += tl.sum(lower * near, 1, keep_dims=True)
        g11 += tl.sum(lower * across, 1, keep_dims=True)

    tl.store(losses + cell, tl.sum(cell_loss))
    out = corners + cell * 4 * channels + c
    tl.store(out, g00, c < channels)
    tl.store(out + channels, g01, c < channels)
    tl.store(out + 2 * channels, g10, c < channels)
    tl.store(out + 3 * channels, g11, c < channels)
