"""Detection of masks whose edges are blended by anti-aliasing, interpolation or lossy compression."""

from collections.abc import Sequence

import numpy as np

from .label_mapping import COLOR_OFFSET, is_color_code

_MIN_FLAT_FRACTION = 0.25
_MANY_BLENDED_CODES = 16
# Class indices are close together, unlike a single gray level between black and white.
_MIN_BLEND_CONTRAST = 32


def find_flat_pixels(values: np.ndarray) -> np.ndarray:
    """Return which pixels of the (H, W) ``values`` belong to a 2x2 block of one value."""
    corner = values[:-1, :-1]
    blocks = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    padded = np.pad(blocks, 1)
    return padded[:-1, :-1] | padded[1:, :-1] | padded[:-1, 1:] | padded[1:, 1:]


def has_blended_edges(codes: np.ndarray, unnamed_codes: Sequence[int]) -> bool:
    """Return whether a mask's unnamed codes are blends of other codes, not classes of their own.

    A class forms regions of one value, or lines. A blend forms no region, and has a darker neighbor
    on one side and a brighter one on the other.

    Args:
        codes: The (H, W) codes of the mask.
        unnamed_codes: The codes in the mask that have no explicit meaning.
    """
    if not unnamed_codes:
        return False
    is_flat = find_flat_pixels(codes)
    if is_flat.mean() < _MIN_FLAT_FRACTION:
        return False
    brightness = _compute_brightness(codes)
    padded = np.pad(brightness, 1, mode='edge')
    rows, columns = np.diff(padded[:, 1:-1], axis=0), np.diff(padded[1:-1], axis=1)
    is_ramp = (rows[:-1] * rows[1:] > 0) | (columns[:, :-1] * columns[:, 1:] > 0)
    is_unnamed = np.isin(codes, unnamed_codes)
    _, indices, counts = np.unique(codes[is_unnamed], return_inverse=True, return_counts=True)
    is_blended = 2 * np.bincount(indices, (is_ramp & ~is_flat)[is_unnamed]) >= counts
    if len(unnamed_codes) == 1:
        contrast = np.abs(brightness[~is_unnamed] - brightness[is_unnamed][0])
        return bool(is_blended[0] and contrast.min() >= _MIN_BLEND_CONTRAST)
    # A mask with many classes may have a few slivers among them.
    is_dominant = is_blended.sum() >= 2 and 4 * counts[is_blended].sum() >= counts.sum()
    return bool(is_dominant or is_blended.sum() >= _MANY_BLENDED_CODES)


def _compute_brightness(codes: np.ndarray) -> np.ndarray:
    if codes.dtype == np.uint8:
        return codes.astype(np.float32)
    rgb = codes.astype(np.int64) - COLOR_OFFSET
    mean = ((rgb >> 16) + (rgb >> 8 & 255) + (rgb & 255)) / 3
    return np.where(is_color_code(codes), mean, codes).astype(np.float32)
