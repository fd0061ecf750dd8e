"""YOLO segmentation text: one polygon per line, and the class names in ``data.yaml``."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from ....utils.errors import InputError
from ..file_pairing import DatasetFiles, ImageIndex, Pairing
from ..images import list_files
from ..text_files import read_lines, read_text
from .base import Annotations, CategoryLabels, Size
from .regions import Region, compose_regions, create_box_error, parse_points

YAML_SUFFIXES = ('.yaml', '.yml')
_NAMES_FILE = 'classes.txt'
_BOX_FIELD_COUNT = 5
# Coordinates are truncated to pixels, and one of 32 may be written as 31.99997.
_ROUNDING_MARGIN = 0.05


class YoloAnnotations(Annotations):
    """The YOLO label files of ``files``, with the class names in the file ``names_path``."""

    def __init__(self, files: DatasetFiles, names_path: Path) -> None:
        self.files = replace(files, masks=_find_label_directory(files))
        self.names_path = names_path
        self.categories = {index + 1: name for index, name in _read_names(names_path).items()}

    def find_used_categories(self) -> set[str]:
        names = set()
        for path in self.pairing.pairs.values():
            with suppress(InputError):  # Drawing the file raises the error again.
                names |= {name for name, _, _ in self._read_rows(path)}
        return names

    def draw_labels(self, image: Path, size: Size, labels: CategoryLabels) -> np.ndarray:
        rows = self._read_rows(self.pairing.pairs[image])
        regions = (_draw_polygon(name, fields, size, entry) for name, fields, entry in rows)
        return compose_regions(regions, size, labels)

    def _pair_images(self) -> Pairing:
        images = ImageIndex(self.files)
        paths = [p for p in list_files(self.files.masks, ('.txt',)) if p.name != _NAMES_FILE]
        matches = images.match_keys({path: self.files.get_mask_key(path) for path in paths})
        pairing = images.skip_unmatched(matches, matches.entries)
        lines = (line for path in matches.entries.values() for _, line in read_lines(path))
        field_counts = (len(line.split()) for line in lines)
        if next(field_counts, 0) == _BOX_FIELD_COUNT and set(field_counts) <= {_BOX_FIELD_COUNT}:
            raise create_box_error(f'The YOLO files in {self.files.masks} have')
        # By the format's definition, an image without objects needs no file.
        pairs = {
            image: matches.entries.get(image) or self.files.masks / f'{images.keys[image]}.txt'
            for image in images.selected
        }
        return Pairing(pairs, pairing.problems)

    def _read_rows(self, path: Path) -> Iterator[tuple[str, list[str], str]]:
        """Yield the category name, the coordinates and the location of each line of ``path``."""
        for line_number, line in read_lines(path) if path.exists() else ():
            entry, (index, *fields) = f'Line {line_number} of {path}', line.split()
            try:
                name = self.categories[float(index) + 1]  # type: ignore[index]
            except (KeyError, ValueError):
                raise InputError(
                    f'{entry} begins with {index!r}, which is not a class index in '
                    f'{self.names_path}.'
                ) from None
            yield name, fields, entry


def find_names_file(masks: Path) -> Path | None:
    """Return the nearest file that names the classes of the label directory ``masks``."""
    absolute = Path(masks).absolute()
    for directory in (absolute, *absolute.parents[:2]):
        paths = sorted(path for path in directory.glob('*.y*ml') if path.suffix in YAML_SUFFIXES)
        if standard := [path for path in paths if path.stem in ('data', 'dataset')]:
            return standard[0]
        paths = [path for path in paths if b'\nnames:' in b'\n' + path.read_bytes()]
        if len(paths) > 1:
            raise InputError(f'{paths[0]} and {paths[1]} both name classes: give one as --masks.')
        if paths or (directory / _NAMES_FILE).is_file():
            return paths[0] if paths else directory / _NAMES_FILE
    return None


def _find_label_directory(files: DatasetFiles) -> Path:
    """Return ``masks``, or the directory in it that has the path of ``images`` with ``labels``."""
    root = files.masks if files.masks.is_dir() else files.masks.parent
    before, separator, after = f'{files.images.absolute().as_posix()}/'.rpartition('/images/')
    mirrored = Path(f'{before}/labels/{after}')
    is_allowed = root != files.masks or mirrored.resolve().is_relative_to(root.resolve())
    return mirrored if separator and is_allowed and mirrored.is_dir() else root


def _read_names(path: Path) -> dict[int, str]:
    if path.suffix not in YAML_SUFFIXES:
        return {line_number - 1: name for line_number, name in read_lines(path)}
    try:
        # BaseLoader builds only strings, so that a class may be called no or 007.
        content: Any = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f'{path} is not valid YAML: {" ".join(str(error).split())}') from None
    content = content if isinstance(content, dict) else {}
    if 'kpt_shape' in content:
        raise InputError(f'{path} describes keypoints: export a segmentation dataset instead.')
    names = content.get('names')
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    entries = names.items() if isinstance(names, dict) else ()
    are_valid = all(key.isdecimal() and isinstance(name, str) and name for key, name in entries)
    if not entries or not are_valid:
        raise InputError(f'{path} must list the classes, as in names: [crack, rust].')
    return dict(sorted((int(key), name) for key, name in entries))


def _draw_polygon(name: str, fields: list[str], size: Size, entry: str) -> Region:
    """Rasterize normalized coordinates with OpenCV, as Ultralytics does."""
    if len(fields) == _BOX_FIELD_COUNT - 1:
        raise InputError(
            f'{entry} is a bounding box or a polygon of 2 points: redraw it with at least 3 points.'
        )
    try:
        coordinates = np.array(fields, np.float64).reshape(-1, 2) * size
    except ValueError:
        raise InputError(f'{entry} has coordinates that are not pairs of numbers.') from None
    points = (parse_points(coordinates, size, entry) + _ROUNDING_MARGIN).astype(np.int32)
    left, top, width, height = cv2.boundingRect(points)
    mask = cv2.fillPoly(np.zeros((height, width), np.uint8), [points], (1,), offset=(-left, -top))
    return Region(name, mask.astype(bool), left, top)
