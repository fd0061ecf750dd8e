"""Masks with a file that names their values: CVAT's ``labelmap.txt``, Roboflow's ``_classes.csv``."""

import csv
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ....continual.class_names import find_background, normalize_class_name
from ....ops import IGNORE
from ....utils.errors import InputError
from ..file_pairing import DatasetFiles, Pairing, pair_files
from ..label_mapping import TRANSPARENT, LabelMapping, format_code, parse_code
from ..masks import convert_codes, read_codes, scan_codes
from ..text_files import read_lines
from .base import Annotations, CategoryLabels, Size

_CVAT_FILE, _CVAT_MASK_DIRECTORY = 'labelmap.txt', 'SegmentationClass'
_ROBOFLOW_FILE, _ROBOFLOW_HEADERS = '_classes.csv', ('pixelvalue', 'class')
# name:red,green,blue:parts:actions
_CVAT_LINE = re.compile(
    r'([^:]+?)\s*:\s*(?:(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*|(?=:))(?::[^:]*){0,2}'
)


class NamedMasks(Annotations):
    """The masks of ``files``, whose values ``names_path`` names, except for the value ``ignore``."""

    def __init__(self, files: DatasetFiles, names_path: Path, ignore: int | None) -> None:
        self.files, self.names_path = files, names_path
        colors: Mapping[int, str] = {}
        if names_path.name == _ROBOFLOW_FILE:
            self.categories = _read_roboflow_classes(names_path)
        else:
            self.categories, colors = _read_cvat_labelmap(names_path)
            if (files.masks / _CVAT_MASK_DIRECTORY).is_dir():
                self.files = replace(files, masks=files.masks / _CVAT_MASK_DIRECTORY)
        # A VOC mask without a color map holds the indices of the lines.
        names = {
            code: name for code, name in {**self.categories, **colors}.items() if code != ignore
        }
        ignore = IGNORE if ignore is None else ignore
        self._mapping = LabelMapping(names, ignore, None, frozenset(colors))

    def find_used_categories(self) -> set[str]:
        codes = set().union(*scan_codes(list(self.pairing.pairs.values()), self._mapping))
        return {name for code, name in self._mapping.names.items() if code in codes}

    def draw_labels(self, image: Path, size: Size, labels: CategoryLabels) -> np.ndarray:
        path, names = self.pairing.pairs[image], self._mapping.names

        def get_label(code: int) -> int:
            if code in names or code == TRANSPARENT:
                return labels[names.get(code)]
            if code == self._mapping.ignore:
                return IGNORE
            raise InputError(
                f'The mask {path} holds {format_code(code)}, which {self.names_path} does not '
                f'name: add it there, or use --ignore "{format_code(code)}".'
            )

        return convert_codes(read_codes(path, self._mapping), get_label)

    def needs_background(self, classes: Collection[str]) -> bool:
        names = set(self.categories.values())
        return bool(find_background(names) or names.difference(classes))

    def get_cache_key(self) -> str:
        return repr(self._mapping)

    def _pair_images(self) -> Pairing:
        return pair_files(self.files)


def find_class_file(masks: Path) -> Path | None:
    """Return the file that names the values of the masks in the directory ``masks``, if any."""
    paths = [masks / _ROBOFLOW_FILE, masks / _CVAT_FILE]
    if masks.absolute().name == _CVAT_MASK_DIRECTORY:
        paths.append(masks.absolute().parent / _CVAT_FILE)
    return next(filter(Path.is_file, paths), None)


def _read_cvat_labelmap(path: Path) -> tuple[dict[int, str], dict[int, str]]:
    """Return the class names by index, and by the code of their color."""
    names: list[str] = []
    colors = []
    for line_number, line in read_lines(path):
        if line.startswith('#'):
            continue
        match = _CVAT_LINE.fullmatch(line)
        channels = [int(channel) for channel in match.groups()[1:] if channel] if match else []
        if not match or max(channels, default=0) > 255:
            raise InputError(f'Line {line_number} of {path} is not of the form name:255,0,0::.')
        names.append(match[1])
        if channels:
            colors.append((parse_code(f'#{bytes(channels).hex()}', str(path)), match[1]))
    # The background has the index 0, wherever its line is.
    background = find_background(names)
    names.sort(key=lambda name: name != background)
    return dict(enumerate(names)), _collect_names(colors, path)


def _read_roboflow_classes(path: Path) -> dict[int, str]:
    """Return the class names by pixel value, from rows such as ``1, crack``."""
    entries: list[tuple[int, str]] = []
    columns = [0, 1]
    for line_number, line in read_lines(path):
        delimiter = next(iter(re.findall('[,;\t]', line)), ',')
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        row = [field.strip() for field in fields]
        headers = list(map(normalize_class_name, row))
        if set(_ROBOFLOW_HEADERS) <= set(headers):
            columns = list(map(headers.index, _ROBOFLOW_HEADERS))
        value, name = (row[column] if column < len(row) else '' for column in columns)
        if name and re.fullmatch(r'[0-9]{1,5}(\.0*)?', value):
            entries.append((parse_code(value, str(path)), name))
        elif any(row) and (entries or value.isdecimal()):  # Earlier rows are the header.
            raise InputError(f'Line {line_number} of {path} is not of the form 1, crack.')
    if not entries:
        raise InputError(
            f'{path} has no rows of the form 1, crack: export the dataset as semantic '
            'segmentation masks.'
        )
    return _collect_names(entries, path)


def _collect_names(entries: Iterable[tuple[int, str]], path: Path) -> dict[int, str]:
    names: dict[int, str] = {}
    for code, name in entries:
        if names.setdefault(code, name) != name:
            raise InputError(
                f'{path} gives {format_code(code)} to both {names[code]} and {name}: make them '
                'distinct, and export the masks again.'
            )
    return names
