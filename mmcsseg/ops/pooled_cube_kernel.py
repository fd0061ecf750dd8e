"""Triton kernels for :mod:`pooled_cube`, on channels-last maps.

FᵀF is applied down the columns once. It is then applied along the rows twice, first for the norms
and then, scaled by them, for the gradient. There are no atomics, so results are reproducible.
"""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from .backend import classify_integers
from .filters import WINDOWS, build_box_grams, build_term_weights, compute_weighted_norms
from .precomputed_gradient import allocate_gradient

_MAX_CHUNK_ELEMENTS = 2**25
# The band of FᵀF is narrower than this on each side of the diagonal.
_HALO = tl.constexpr(32)
_MAX_TILE = _BLOCK = 64


def get_specialization(
    student: Tensor, teacher: Tensor, spatial: float, channel: float
) -> Hashable | None:
    """What the compiled kernels depend on; None if a sample exceeds their 32-bit offsets."""
    _, channels, height, width = student.shape
    if channels * height * width * len(WINDOWS) >= 2**31:
        return None
    tiles = (*_get_tiling(height).values(), *_get_tiling(width).values())
    integers = classify_integers(channels, height, width, width * channels)
    return teacher.dtype, bool(spatial), bool(channel), tiles, integers


def select_first_sample(teacher: Tensor, *weights: float) -> tuple:
    """The arguments of :func:`evaluate` for the first sample alone."""
    return teacher[:1], *weights


def evaluate(
    student: Tensor, needs_gradient: bool, teacher: Tensor, spatial: float, channel: float
) -> tuple[Tensor, Tensor | None]:
    """The loss and its gradient."""
    student, teacher = (x.contiguous(memory_format=torch.channels_last) for x in (student, teacher))
    batch, channels, height, width = student.shape
    device, sample_size = student.device, channels * height * width
    chunk_size = min(batch, max(1, _MAX_CHUNK_ELEMENTS // sample_size))
    # float16 would overflow on squares, and Triton's interpreter has no bfloat16 product.
    is_bfloat16 = student.dtype == torch.bfloat16 and student.is_cuda
    dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    down, across = (build_box_grams(side, dtype, device) for side in (height, width))
    weights = build_term_weights(spatial / batch, channel / batch, torch.float32, device)
    # float32 tiles must be smaller and unpipelined to fit in shared memory.
    block, num_stages = (_BLOCK, 2) if is_bfloat16 else (32, 1)
    options = {'WINDOWS': len(WINDOWS) if spatial else 0, 'BLOCK': block, 'num_stages': num_stages}
    down_options, across_options = ({**options, **_get_tiling(side)} for side in (height, width))
    across_options.update(CHANNEL=bool(channel), TERMS=len(weights))
    down_tiles = cdiv(height, down_options['TILE']) * cdiv(width * channels, block)
    across_tiles = height * cdiv(width, across_options['TILE']) * cdiv(channels, block)

    workspace = student.new_empty((chunk_size, len(WINDOWS), sample_size), dtype=dtype)
    squared_norms = student.new_zeros((batch, len(weights), across_tiles), dtype=torch.float32)
    gradient, losses = allocate_gradient(student), []
    for start in range(0, batch, chunk_size):
        count = min(chunk_size, batch - start)
        maps = (student, teacher, workspace, start)
        if spatial:
            _filter_down[down_tiles, count](*maps, down, height, width * channels, **down_options)
        launch, inputs = (
            _filter_across[across_tiles, count],
            (*maps, across, height, width, channels),
        )
        launch(*inputs, squared_norms, gradient, GRADIENT=False, **across_options)
        loss, factors = compute_weighted_norms(squared_norms[start : start + count].sum(2), weights)
        losses.append(loss)
        if needs_gradient:
            launch(*inputs, factors, gradient, GRADIENT=True, **across_options)
    return sum(losses[1:], losses[0]), gradient if needs_gradient else None


def _get_tiling(length: int) -> dict[str, int]:
    """Along one axis, a program computes ``TILE`` positions from ``SPAN`` positions around them."""
    span = min(128, max(16, triton.next_power_of_2(length)))
    return {'TILE': min(span, _MAX_TILE), 'SPAN': span}


@triton.jit
def _get_sources(first, length, SPAN: tl.constexpr):
    return tl.maximum(tl.minimum(first - _HALO, length - SPAN), 0) + tl.arange(0, SPAN)


@triton.jit
def _load_difference(student, teacher, offsets, mask):
    s = tl.load(student + offsets, mask, 0.0).to(tl.float32)
    t = tl.load(teacher + offsets, mask, 0.0).to(tl.float32)
    return (t - s) * (t + s)


@triton.jit
def _filter_tile(grams, window, targets, sources, length, x):
    offsets = (window * length + targets[:, None]) * length + sources[None, :]
    gram = tl.load(grams + offsets, (targets[:, None] < length) & (sources[None, :] < length), 0.0)
    return tl.dot(gram, x, input_precision='tf32x3')


@triton.jit
def _filter_channels(
    student, teacher, pixels, is_inside, sources, c, channels, dtype: tl.constexpr
):
    """The contribution of the channels ``sources`` to FᵀF D at the channels ``c``."""
    is_source = (sources >= 0) & (sources < channels)
    x = _load_difference(
        student, teacher, pixels + sources[None, :], is_inside & is_source[None, :]
    )
    low, high = tl.minimum(sources[:, None], c), tl.maximum(sources[:, None], c)
    gram = tl.maximum(tl.minimum(low + 2, channels) - tl.maximum(high - 1, 0), 0)
    return tl.dot(x.to(dtype), gram.to(tl.float32).to(dtype), input_precision='tf32x3')


@triton.jit(do_not_specialize=['start'])
def _filter_down(
    student, teacher, workspace, start, grams, height, row_size,
    TILE: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    sample, size, tiles = tl.program_id(1), height * row_size, tl.cdiv(height, TILE)
    sample_offset = (start + sample).to(tl.int64) * size
    top = tl.program_id(0) % tiles * TILE
    rows, sources = top + tl.arange(0, TILE), _get_sources(top, height, SPAN)
    columns = (tl.program_id(0) // tiles * BLOCK + tl.arange(0, BLOCK))[None, :]
    x = _load_difference(
        student + sample_offset,
        teacher + sample_offset,
        sources[:, None] * row_size + columns,
        (sources[:, None] < height) & (columns < row_size),
    ).to(grams.dtype.element_ty)
    for window in range(WINDOWS):
        tl.store(
            workspace + (sample * WINDOWS + window) * size + rows[:, None] * row_size + columns,
            _filter_tile(grams, window, rows, sources, height, x),
            (rows[:, None] < height) & (columns < row_size),
        )


@triton.jit(do_not_specialize=['start'])
def _filter_across(
    student, teacher, workspace, start, grams, height, width, channels, terms, gradient,
    TILE: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, WINDOWS: tl.constexpr,
    TERMS: tl.constexpr, CHANNEL: tl.constexpr, GRADIENT: tl.constexpr,
):  # fmt: skip
    """Write this tile's part of each squared norm to ``terms``, or read factors from there."""
    tile, sample, size = tl.program_id(0), tl.program_id(1), height * width * channels
    tiles, blocks = tl.cdiv(width, TILE), tl.cdiv(channels, BLOCK)
    left, first_channel = tile % tiles * TILE, tile // tiles % blocks * BLOCK
    columns, sources = left + tl.arange(0, TILE), _get_sources(left, width, SPAN)
    c = first_channel + tl.arange(0, BLOCK)[None, :]
    row_offset = tile // (tiles * blocks) * width * channels
    map_offset = (start + sample).to(tl.int64) * size + row_offset
    student, teacher = student + map_offset, teacher + map_offset
    pixels, is_column = columns[:, None] * channels, columns[:, None] < width
    is_inside = is_column & (c < channels)
    if GRADIENT:
        terms += sample * TERMS
    else:
        terms += (start + sample) * TERMS * tl.num_programs(0) + tile
        difference = _load_difference(student, teacher, pixels + c, is_inside)

    total = tl.zeros((TILE, BLOCK), tl.float32)
    for window in range(WINDOWS):
        source = workspace + (sample * WINDOWS + window) * size + row_offset
        mask = (sources[:, None] < width) & (c < channels)
        x = tl.load(source + sources[:, None] * channels + c, mask, 0.0)
        filtered = _filter_tile(grams, window, columns, sources, width, x)
        if GRADIENT:
            total += filtered * tl.load(terms + window)
        else:
            tl.store(terms + window * tl.num_programs(0), tl.sum(filtered * difference))

    if CHANNEL:
        dtype: tl.constexpr = grams.dtype.element_ty
        own, halo = first_channel + tl.arange(0, BLOCK), first_channel + tl.arange(0, 16)
        mixed = (
            _filter_channels(student, teacher, pixels, is_column, halo - 16, c, channels, dtype)
            + _filter_channels(student, teacher, pixels, is_column, own, c, channels, dtype)
            + _filter_channels(
                student, teacher, pixels, is_column, halo + BLOCK, c, channels, dtype
            )
        )
        if GRADIENT:
            total += mixed * tl.load(terms + TERMS - 1)
        else:
            tl.store(terms + (TERMS - 1) * tl.num_programs(0), tl.sum(mixed * difference))
    if GRADIENT:
        total *= tl.load(student + pixels + c, is_inside, 0.0).to(tl.float32)
        tl.store(gradient + map_offset + pixels + c, total, is_inside)
