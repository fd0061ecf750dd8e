"""LabelMe JSON: one file of shapes for each image."""

import base64
import io
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel

from ....utils.errors import InputError
from ....utils.validation import convert_errors
from ..file_pairing import DatasetFiles, ImageIndex, Pairing, convert_to_key
from ..file_scan import get_file_signature
from .base import Annotations, CategoryLabels, Size
from .parsing import CategoryName, read_json, validate_content
from .regions import Region, check_stated_size, compose_regions, parse_points

DEFAULT_LINE_WIDTH = 10
"""The width in pixels with which LabelMe's own export draws lines."""

_MIN_POINT_COUNTS = {
    'polygon': 3, 'oriented_rectangle': 4, 'rectangle': 2, 'circle': 2, 'mask': 2, 'line': 2,
    'linestrip': 2,
}  # fmt: skip
_POINT_TYPES = ('point', 'points')


class _Shape(BaseModel):
    label: CategoryName
    points: list[Any]
    shape_type: str | None = None
    mask: str | None = None


class _File(BaseModel):
    shapes: list[_Shape]
    imagePath: str | None = None
    imageWidth: int | None = None
    imageHeight: int | None = None


class LabelMeAnnotations(Annotations):
    """The LabelMe files among the JSON files ``paths``, with lines ``line_width`` pixels wide."""

    def __init__(self, files: DatasetFiles, paths: Sequence[Path], line_width: int) -> None:
        self.files, self.line_width = files, line_width
        self._summaries: dict[Path, tuple[str, frozenset[str]]] = {}
        self.errors: dict[Path, InputError] = {}
        for path in paths:
            try:
                if summary := _summarize_file(path, tuple(get_file_signature(path))):
                    self._summaries[path] = summary
            except InputError as error:
                self.errors[path] = error
        names = {name for _, used_names in self._summaries.values() for name in used_names}
        # The names of the background and of ignored regions begin with an underscore.
        self.categories = dict(enumerate(sorted(names, key=lambda n: (n.startswith('_'), n)), 1))

    @property
    def file_count(self) -> int:
        """The number of valid LabelMe files."""
        return len(self._summaries)

    def find_used_categories(self) -> set[str]:
        paths = self._summaries.keys() & self.pairing.pairs.values()
        return {name for path in paths for name in self._summaries[path][1]}

    def draw_labels(self, image: Path, size: Size, labels: CategoryLabels) -> np.ndarray:
        path = self.pairing.pairs[image]
        content = validate_content(_File, read_json(path), path, 'LabelMe')
        check_stated_size(content.imageWidth, content.imageHeight, size, str(path))
        regions = (
            _draw_shape(shape, size, self.line_width, f'shapes[{index}] ({shape.label}) in {path}')
            for index, shape in enumerate(content.shapes)
            if shape.shape_type not in _POINT_TYPES
        )
        return compose_regions(regions, size, labels)

    def get_cache_key(self) -> str:
        return f'{super().get_cache_key()} {self.line_width}'

    def _pair_images(self) -> Pairing:
        images = ImageIndex(self.files)
        keys = {path: self.files.get_mask_key(path) for path in (*self._summaries, *self.errors)}
        for path, (image_path, _) in self._summaries.items():
            # imagePath is stale after both files are renamed, so the file's own name comes first.
            if image_path and not images.find_paths(keys[path]):
                keys[path] = convert_to_key(image_path)
        matches = images.match_keys(keys)
        pairing = images.skip_unmatched(matches, matches.entries)
        if not self.files.split:  # The error of a paired file is raised when it is drawn.
            pairing.problems += [self.errors[p] for p in matches.unused if p in self.errors]
        return pairing


@lru_cache(maxsize=2**17)
def _summarize_file(path: Path, signature: tuple[int, ...]) -> tuple[str, frozenset[str]] | None:
    """Return the ``imagePath`` and the category names of a LabelMe file; None for other JSON."""
    content = read_json(path)
    if not isinstance(content, dict) or 'shapes' not in content:
        return None
    file = validate_content(_File, content, path, 'LabelMe')
    names = (shape.label for shape in file.shapes if shape.shape_type not in _POINT_TYPES)
    return file.imagePath or '', frozenset(names)


def _draw_shape(shape: _Shape, size: Size, line_width: int, entry: str) -> Region:
    """Rasterize ``shape`` with Pillow, as LabelMe does, inside its bounding box."""
    shape_type = shape.shape_type or 'polygon'
    if shape_type not in _MIN_POINT_COUNTS:
        raise InputError(
            f'{entry} has the shape_type {shape_type!r}, not one of {", ".join(_MIN_POINT_COUNTS)}.'
        )
    points = parse_points(shape.points, size, entry, _MIN_POINT_COUNTS[shape_type])
    if shape_type == 'mask':
        return _decode_mask(shape, points, size, entry)
    if shape_type == 'circle':
        radius = np.linalg.norm(points[1] - points[0])
        points = np.array([points[0] - radius, points[0] + radius])
    low, high = points.min(axis=0), points.max(axis=0)
    origin = np.clip(low - line_width, 0, size).astype(int)
    end = np.clip(high + line_width + 1, 0, size).astype(int)
    canvas = Image.new('1', tuple((end - origin).tolist()))
    draw, box = ImageDraw.Draw(canvas), [*(low - origin), *(high - origin)]
    vertices = [(x, y) for x, y in (points - origin).tolist()]
    if shape_type == 'circle':
        draw.ellipse(box, fill=1, outline=1)
    elif shape_type == 'rectangle':
        draw.rectangle(box, fill=1, outline=1)
    elif shape_type in ('line', 'linestrip'):
        draw.line(vertices, fill=1, width=line_width, joint='curve')
    else:
        draw.polygon(vertices, fill=1, outline=1)
    return Region(shape.label, np.asarray(canvas), *origin.tolist())


def _decode_mask(shape: _Shape, corners: np.ndarray, size: Size, entry: str) -> Region:
    with (
        convert_errors(f'{entry} has a mask that is not a base64-encoded PNG'),
        Image.open(io.BytesIO(base64.b64decode(shape.mask or '')), formats=['PNG']) as patch,
    ):
        if patch.width > 2 * size[0] or patch.height > 2 * size[1]:
            check_stated_size(patch.width, patch.height, size, f'The mask of {entry}')
        mask = np.asarray(patch.convert('L') if len(patch.getbands()) > 1 else patch) != 0
    if not (corners % 1).any():  # Integer corners are inclusive bounds, and crop the mask.
        width, height = np.ptp(corners, axis=0).astype(int) + 1
        mask = mask[:height, :width]
    return Region(shape.label, mask, *corners.min(axis=0).round().astype(int).tolist())
