"""Validation and composition of the shapes of one image."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ....utils.errors import InputError
from ..images import MAX_PIXELS
from .base import CategoryLabels, Size

# Tools let a vertex overshoot the border slightly. Ultralytics accepts 1% of the side.
_TOLERANCE_FRACTION, _MIN_TOLERANCE_PIXELS = 0.01, 2


class Region(NamedTuple):
    """The boolean ``mask`` of one shape, whose first pixel is at (``left``, ``top``) in the image."""

    category: str
    mask: np.ndarray
    left: int = 0
    top: int = 0


def compose_regions(regions: Iterable[Region], size: Size, labels: CategoryLabels) -> np.ndarray:
    """Return the (H, W) labels of ``regions``, clipped to ``size``.

    Where regions overlap, the smallest is on top, and the last of those with equal areas.
    """
    result = np.full(size[::-1], labels[None], np.uint8)
    top_areas = np.full(size[::-1], MAX_PIXELS, np.int32)
    for category, mask, left, top in regions:
        mask = mask[max(-top, 0) : max(size[1] - top, 0), max(-left, 0) : max(size[0] - left, 0)]
        left, top, area = max(left, 0), max(top, 0), np.count_nonzero(mask)
        window = np.s_[top : top + mask.shape[0], left : left + mask.shape[1]]
        is_visible = mask & (area <= top_areas[window])
        result[window][is_visible] = labels[category]
        top_areas[window][is_visible] = area
    return result


def parse_points(coordinates: Any, size: Size, entry: str, min_count: int = 3) -> np.ndarray:
    """Validate the points of a shape, and return them as an (N, 2) array.

    Args:
        coordinates: x and y in pixels, alternating or in pairs.
        size: The size of the image.
        entry: The location of the shape, for error messages.
        min_count: The minimum number of points.
    """
    try:
        points = np.array(coordinates, np.float64).reshape(-1, 2)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f'{entry} has coordinates that are not pairs of numbers.') from None
    if len(points) < min_count:
        raise InputError(
            f'{entry} has {len(points)} points, but needs at least {min_count}: redraw or delete it.'
        )
    tolerance = np.maximum(np.multiply(size, _TOLERANCE_FRACTION), _MIN_TOLERANCE_PIXELS)
    is_inside = ((points >= -tolerance) & (points <= size + tolerance)).all(axis=1)
    if not is_inside.all():
        x, y = points[is_inside.argmin()]
        raise InputError(
            f'{entry} has the point ({x:g}, {y:g}), outside its {size[0]}x{size[1]} image: move '
            'the point, or use the image that was annotated.'
        )
    return points


def check_stated_size(width: Any, height: Any, size: Size, entry: str) -> None:
    """Raise an InputError if ``entry`` states a ``width`` and ``height`` other than ``size``."""
    if width in (None, size[0]) and height in (None, size[1]):
        return
    stated = f'{entry} states the size {width!r}x{height!r}'
    if isinstance(width, int) and isinstance(height, int) and width * height > MAX_PIXELS:
        raise InputError(f'{stated}, but the limit is {MAX_PIXELS:,} pixels.')
    detail = ' once its EXIF rotation, if any, is applied' if (height, width) == size else ''
    raise InputError(
        f'{stated}, but the image is {size[0]}x{size[1]}{detail}: use the image that was annotated.'
    )


def create_box_error(subject: str) -> InputError:
    """Return the error for annotations that are bounding boxes; ``subject`` ends with a verb."""
    return InputError(
        f'{subject} only bounding boxes, which do not label pixels: annotate polygons or masks, '
        'and export them in a segmentation format.'
    )
