"""Bilinear upsampling in chunks of rows, so that no full-size map is allocated."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .filters import build_interpolation_matrix
from .precomputed_gradient import apply_precomputed_gradient, get_accumulation_dtype

_MAX_CHUNK_ELEMENTS = {'cpu': 2**20, 'gpu': 2**25}

ChunkIndex = tuple[slice, slice, slice]
"""The index of a chunk in a (B, C, H, W) map: its samples, all channels, and its rows."""


ChunkLoss = Callable[[Tensor, ChunkIndex], Tensor]


class Chunk(NamedTuple):
    """Part of an upsampled map, with its source index and the two interpolation matrices."""

    chunk_index: ChunkIndex
    values: Tensor
    source: ChunkIndex
    matrices: tuple[Tensor, Tensor] | None


def iterate_chunks(logits: Tensor, size: tuple[int, int], align_corners: bool) -> Iterator[Chunk]:
    """Yield (B, C, h, w) ``logits``, upsampled to ``size``, as chunks in at least float32."""
    batch, channels, height, width = logits.shape
    dtype, device = get_accumulation_dtype(logits), logits.device
    logits = logits.contiguous()
    is_full_size = (height, width) == tuple(size)
    if not is_full_size:
        row_matrix = build_interpolation_matrix(height, size[0], align_corners, dtype, device)
        column_matrix = build_interpolation_matrix(width, size[1], align_corners, dtype, device)
    max_elements = _MAX_CHUNK_ELEMENTS['cpu' if logits.is_cpu else 'gpu']
    row_count = min(size[0], max(1, max_elements // (channels * size[1])))
    sample_count = max(1, max_elements // (channels * size[1] * row_count))
    for start in range(0, batch, sample_count):
        samples = slice(start, start + sample_count)
        for top in range(0, size[0], row_count):
            rows = slice(top, top + row_count)
            index = (samples, slice(None), rows)
            if is_full_size:
                yield Chunk(index, logits[index].to(dtype, copy=True), index, None)
                continue
            low, high = (edge * height // size[0] for edge in (top, rows.stop))
            source_rows = slice(max(0, low - 1), high + 2)
            source, row_weights = (samples, slice(None), source_rows), row_matrix[rows, source_rows]
            values = row_weights @ (logits[source].to(dtype).contiguous() @ column_matrix.T)
            yield Chunk(index, values, source, (row_weights, column_matrix))


def sum_over_chunks(
    logits: Tensor,
    size: tuple[int, int],
    align_corners: bool,
    needs_gradient: bool,
    overwrite: ChunkLoss,
    extra_channels: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Sum a loss over upsampled pixels.

    Args:
        logits: (B, N, h, w).
        size, align_corners: As for ``F.interpolate``.
        needs_gradient: Whether to compute the gradient.
        overwrite: Returns the loss of a chunk, and overwrites the chunk with its gradient.
        extra_channels: (B, M, h, w), appended to each chunk. They get no gradient.

    Returns:
        The scalar loss, and its gradient with respect to ``logits`` or None.
    """
    loss = logits.new_zeros((), dtype=get_accumulation_dtype(logits))
    gradient = loss.new_zeros(logits.shape) if needs_gradient else None
    channels = logits if extra_channels is None else torch.cat([logits, extra_channels.detach()], 1)
    for chunk in iterate_chunks(channels, size, align_corners):
        loss += overwrite(chunk.values, chunk.chunk_index)
        if gradient is not None:
            chunk_gradient = chunk.values[:, : logits.shape[1]]
            if chunk.matrices:
                row_matrix, column_matrix = chunk.matrices
                chunk_gradient = (row_matrix.T @ chunk_gradient) @ column_matrix
            gradient[chunk.source].add_(chunk_gradient)
    return loss, gradient


def compute_chunked_loss(
    logits: Tensor, size: tuple[int, int], align_corners: bool, overwrite: ChunkLoss
) -> Tensor:
    """Return the loss of :func:`sum_over_chunks` as a differentiable scalar."""
    return apply_precomputed_gradient(
        logits, lambda x, needed: sum_over_chunks(x, size, align_corners, needed, overwrite)
    )


def exp_shifted_(z: Tensor) -> tuple[Tensor, Tensor]:
    """Set ``z`` to exp(z - max) in place; return its former log-sum-exp and its new channel sum."""
    if z.shape[1] == 0:
        ones = z.new_ones((len(z), 1, *z.shape[2:]))
        return ones * -torch.inf, ones
    maximum = z.amax(1, keepdim=True)
    total = z.sub_(maximum).exp_().sum(1, keepdim=True)
    return maximum + total.log(), total
