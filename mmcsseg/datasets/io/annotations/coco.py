"""COCO JSON: polygons, and compressed and uncompressed run-length encodings (RLE)."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pydantic import BaseModel

from ....continual.class_names import find_background
from ....utils.errors import InputError
from ..file_pairing import DatasetFiles, ImageIndex, Pairing, convert_to_key
from ..file_scan import get_file_signature
from .base import Annotations, CategoryLabels, Size
from .parsing import CategoryName, read_json, validate_content
from .regions import Region, check_stated_size, compose_regions, create_box_error, parse_points


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(BaseModel):
    id: int
    name: CategoryName


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[Any]  # Each is validated when it is drawn.


class _Index(NamedTuple):
    images: dict[str, _Image]
    names: dict[str, str]
    annotations: list[Any]
    indices_by_image: dict[str, list[int]]


class CocoAnnotations(Annotations):
    """The COCO file at ``path``."""

    def __init__(self, files: DatasetFiles, path: Path) -> None:
        self.files, self.path = files, path
        self._index = _load_index(path, tuple(get_file_signature(path)))
        names = {int(key): name for key, name in self._index.names.items()}
        # The value 0 is the background's. Roboflow gives that id to a category with no annotation.
        is_zero_used = any(entry['category_id'] in (0, '0') for entry in self._index.annotations)
        offset = int(is_zero_used and not find_background([names.get(0, '')]))
        self.categories = {key + offset: names[key] for key in sorted(names)}
        self._image_ids: dict[Path, str] = {}

    def find_used_categories(self) -> set[str]:
        index = self._index
        return {
            index.names[_format_id(index.annotations[annotation_index]['category_id'])]
            for image in self.pairing.pairs
            for annotation_index in index.indices_by_image[self._image_ids[image]]
        }

    def draw_labels(self, image: Path, size: Size, labels: CategoryLabels) -> np.ndarray:
        entry = self._index.images[self._image_ids[image]]
        location = f'The image {entry.file_name} (id {entry.id}) in {self.path}'
        check_stated_size(entry.width, entry.height, size, location)
        return compose_regions(self._decode_regions(str(entry.id), size, labels), size, labels)

    def _pair_images(self) -> Pairing:
        images = ImageIndex(self.files)
        keys = {key: convert_to_key(entry.file_name) for key, entry in self._index.images.items()}
        matches = images.match_keys(keys, lambda key: f'{keys[key]} (id {key})')
        self._image_ids = matches.entries
        return images.skip_unmatched(matches, dict.fromkeys(matches.entries, self.path))

    def _decode_regions(
        self, image_id: str, size: Size, labels: CategoryLabels
    ) -> Iterator[Region]:
        for index in self._index.indices_by_image[image_id]:
            annotation = self._index.annotations[index]
            name = self._index.names[_format_id(annotation['category_id'])]
            entry = _describe_annotation(annotation, index, self.path)
            if annotation.get('segmentation'):
                rle = _convert_to_rle(annotation['segmentation'], size, entry)
                left, top, width, height = map(int, coco_mask.toBbox(rle))
                mask = coco_mask.decode(rle)[top : top + height, left : left + width]
                yield Region(name, mask.astype(bool), left, top)
            elif labels[name] != labels[None]:
                raise InputError(
                    f'{entry} has no segmentation, and a bounding box does not label pixels: '
                    f'draw its outline, or leave {name} out of --classes.'
                )


@lru_cache(maxsize=2)
def _load_index(path: Path, signature: tuple[int, ...]) -> _Index:
    """Parse the file at ``path`` once for each ``signature``. Ids become strings."""
    content = validate_content(_File, read_json(path), path, 'COCO')
    images = {str(image.id): image for image in content.images}
    names = {str(category.id): category.name for category in content.categories}
    _check_unique_ids([str(image.id) for image in content.images], 'images', path)
    _check_unique_ids([str(category.id) for category in content.categories], 'categories', path)
    indices_by_image: dict[str, list[int]] = {key: [] for key in images}
    for index, annotation in enumerate(content.annotations):
        try:
            names[_format_id(annotation['category_id'])]
            indices_by_image[_format_id(annotation['image_id'])].append(index)
        except (KeyError, TypeError):
            raise _create_reference_error(annotation, index, path, names) from None
    if content.annotations and not any(entry.get('segmentation') for entry in content.annotations):
        raise create_box_error(f'The COCO file {path} has')
    return _Index(images, names, content.annotations, indices_by_image)


def _format_id(value: Any) -> str:
    """Return one string for the ids 1, 1.0 and '1'."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _check_unique_ids(ids: list[str], table: str, path: Path) -> None:
    first_indices: dict[str, int] = {}
    for index, key in enumerate(ids):
        if first_indices.setdefault(key, index) != index:
            raise InputError(f'{table}[{index}] in {path} repeats the id {key}.')


def _create_reference_error(
    annotation: Any, index: int, path: Path, names: dict[str, str]
) -> InputError:
    if not isinstance(annotation, dict):
        return InputError(f'annotations[{index}] in {path} is not an object.')
    if 'segments_info' in annotation:
        return InputError(f'{path} is in the COCO panoptic format: export COCO instances instead.')
    is_category_known = _format_id(annotation.get('category_id')) in names
    key, table = ('image_id', 'images') if is_category_known else ('category_id', 'categories')
    return InputError(
        f'{_describe_annotation(annotation, index, path)} has the {key} {annotation.get(key)!r}, '
        f'which is not in "{table}".'
    )


def _describe_annotation(annotation: dict, index: int, path: Path) -> str:
    return f'annotations[{index}] (id {annotation.get("id")}) in {path}'


def _convert_to_rle(segmentation: Any, size: Size, entry: str) -> Any:
    """Validate ``segmentation``, which pycocotools does not, and return it as a compressed RLE."""
    width, height = size
    match segmentation:
        case [first, *_]:
            parts = segmentation if isinstance(first, list) else [segmentation]
            polygons = [parse_points(part, size, entry).ravel().tolist() for part in parts]
            return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
        case {'size': [rle_height, rle_width], 'counts': str() | list() as counts}:
            check_stated_size(rle_width, rle_height, size, entry)
            runs = _parse_run_lengths(counts) if isinstance(counts, str) else counts
            if not all(isinstance(n, int) and n >= 0 for n in runs) or sum(runs) != width * height:
                raise InputError(
                    f'{entry} has RLE counts that do not cover its {width}x{height} image: export '
                    'it again.'
                )
            rle = {'size': [height, width], 'counts': counts}
            return rle if isinstance(counts, str) else coco_mask.frPyObjects(rle, height, width)
    raise InputError(f'{entry} has a segmentation that is neither a list of polygons nor an RLE.')


def _parse_run_lengths(text: str) -> list[int]:
    """Return the run lengths of a compressed RLE; an empty list if ``text`` is malformed."""
    # A number is a signed little-endian integer with 5 bits per character. P to o continue it.
    numbers = re.findall('[P-o]{0,6}[0-O]', text)
    if sum(map(len, numbers)) != len(text):
        return []
    runs: list[int] = []
    for number in numbers:
        value = sum((ord(digit) - 48) % 32 << 5 * index for index, digit in enumerate(number))
        if number[-1] >= '@':
            value -= 1 << 5 * len(number)
        runs.append(value + runs[-2] if len(runs) > 2 else value)
    return runs
