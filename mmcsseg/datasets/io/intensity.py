"""The intensity range that maps a dataset's images of more than 8 bits to 8 bits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import InputError

_NO_DATA_VALUES = (-32768, -9999, 32767, 65535)
_MAX_MAGNITUDE = 2**31 - 2
_MAX_SAMPLE_COUNT = 2**20
# Fewer images than this may all be dark by chance.
_MIN_DARK_IMAGE_COUNT = 3


class IntensityRange(NamedTuple):
    """The sample values that are read as black and as white.

    Attributes:
        is_explicit: Whether the user set the range, and so intends to clip the values outside it.
    """

    low: float
    high: float
    is_explicit: bool = False


FULL_16_BIT_RANGE = IntensityRange(0, 2**16)


class IntensityStatistics(NamedTuple):
    """The 0.1th, 10th, 90th and 99.9th percentile of an image's samples, and their type."""

    minimum: float
    lower: float
    upper: float
    maximum: float
    is_float: bool


def measure_intensity(pixels: np.ndarray) -> IntensityStatistics | None:
    """Return the statistics of ``pixels`` without no-data values, or None for 8-bit pixels."""
    if pixels.dtype == np.uint8:
        return None
    stride = math.ceil(math.sqrt(pixels.size / _MAX_SAMPLE_COUNT))
    samples = pixels[::stride, ::stride].astype(np.float64)
    valid = samples[(np.abs(samples) < _MAX_MAGNITUDE) & ~np.isin(samples, _NO_DATA_VALUES)]
    percentiles = np.percentile(valid if valid.size else [0], (0.1, 10, 90, 99.9)).tolist()
    return IntensityStatistics._make([*percentiles, pixels.dtype.kind == 'f'])


def convert_to_8_bits(pixels: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Map ``intensity_range`` linearly to 0..255. Other values are clipped, and NaN is black."""
    low, high, _ = intensity_range
    clipped = np.nan_to_num(pixels.astype(np.float32).clip(low, high), nan=low, copy=False)
    return ((clipped - low) * (256 / (high - low))).clip(0, 255).astype(np.uint8)


def is_legacy_meta(dataset_meta: Mapping[str, Any] | None) -> bool:
    """Return whether a checkpoint is from mmseg or mmcsseg 0.3.0, which read the high byte of 16 bits."""
    return dataset_meta is not None and 'intensity_range' not in dataset_meta


def select_intensity_range(
    statistics: Mapping[Any, IntensityStatistics], dataset_meta: Mapping[str, Any] | None = None
) -> IntensityRange | None:
    """Return the one intensity range with which a set of images is read.

    Args:
        statistics: The statistics of each image of more than 8 bits, by path.
        dataset_meta: That of the checkpoint that reads the images, if any. Its range has priority.

    Returns:
        The range, or None if the checkpoint has none and all images have 8 bits.
    """
    if dataset_meta and (stored := dataset_meta.get('intensity_range')):
        return IntensityRange(stored[0], stored[1], bool(dataset_meta.get('is_intensity_explicit')))
    if not statistics:
        return None
    low = min(entry.minimum for entry in statistics.values())
    high = max(entry.maximum for entry in statistics.values())
    is_float = any(entry.is_float for entry in statistics.values())
    if is_legacy_meta(dataset_meta) and not is_float and low >= 0 and 2**12 <= high < 2**16:
        return FULL_16_BIT_RANGE
    nominal_high = 1 if is_float and high <= 1 else 2 ** max(8, int(high).bit_length())
    # Signed data, and data in a narrow band such as temperatures, do not fit a bit depth.
    if low < high and (low < -nominal_high / 32 or high - low < nominal_high / 8):
        return IntensityRange(low, high)
    return IntensityRange(0, nominal_high)


def find_intensity_mismatches(
    statistics: Mapping[Any, IntensityStatistics], intensity_range: IntensityRange
) -> dict[Any, InputError]:
    """Return an error for each image that ``intensity_range`` would saturate or make black.

    Args:
        statistics: The statistics of each image of more than 8 bits, by path.
        intensity_range: The range with which the images are read.
    """
    low, high, is_explicit = intensity_range
    if is_explicit:
        return {}
    span = high - low
    mismatched = [
        path
        for path, entry in statistics.items()
        if entry.lower < low - span / 4 or entry.upper > high + span / 4
    ]
    # One dark image is a valid input. Images of one type that are all dark have another scale.
    for is_float in (False, True):
        peaks = {path: s.maximum for path, s in statistics.items() if s.is_float == is_float}
        divisor = 16 if len(peaks) >= _MIN_DARK_IMAGE_COUNT else 256
        if peaks and 0 < max(peaks.values()) - low < span / divisor:
            mismatched += peaks
    return {
        path: InputError(
            f'{path} holds values from {statistics[path].minimum:g} to {statistics[path].maximum:g}, '
            f'but the intensity range is {low:g} to {high:g}: rescale it to that range, or convert '
            'it to 8 bits.'
        )
        for path in mismatched
    }


def describe_intensity_range(intensity_range: Sequence[float]) -> str:
    """Return the sentence that tells the user which range is in use."""
    low, high = intensity_range[:2]
    return f'Intensity range of images with more than 8 bits: {low:g} (black) to {high:g} (white).'
