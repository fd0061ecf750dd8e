"""One directory of binary masks for each class."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ....continual.class_names import BACKGROUND
from ....utils.errors import InputError
from ..file_pairing import DatasetFiles, ImageIndex, Matches, Pairing
from ..file_scan import get_file_signature
from ..label_mapping import TRANSPARENT, LabelMapping, format_code
from ..masks import count_codes, read_codes, scan_codes
from .base import Annotations, CategoryLabels, Size
from .regions import Region, compose_regions

_BINARY_MAPPING = LabelMapping({0: BACKGROUND, 255: 'foreground'}, None, None, frozenset())
_EMPTY_CODES = frozenset({0, TRANSPARENT})


class ClassDirectories(Annotations):
    """The masks ``paths_by_class``, by the name of their subdirectory of ``files.masks``."""

    def __init__(self, files: DatasetFiles, paths_by_class: Mapping[str, Sequence[Path]]) -> None:
        self.files, self._paths_by_class = files, paths_by_class
        self.categories = dict(enumerate(sorted(paths_by_class), 1))
        self._masks_by_class: dict[str, dict[Path, Path]] = {}

    def find_used_categories(self) -> set[str]:
        images = self.pairing.pairs
        return {
            name
            for name, masks in self._masks_by_class.items()
            for codes in scan_codes([masks[i] for i in images if i in masks], _BINARY_MAPPING)
            if codes - _EMPTY_CODES
        }

    def draw_labels(self, image: Path, size: Size, labels: CategoryLabels) -> np.ndarray:
        regions = (
            Region(name, _read_binary_mask(masks[image], size))
            for name, masks in self._masks_by_class.items()
            if image in masks
        )
        return compose_regions(regions, size, labels)

    def get_cache_key(self) -> str:
        paths = (path for paths in self._paths_by_class.values() for path in paths)
        signatures = [(path, get_file_signature(path)) for path in paths]
        return f'{self.files.mask_suffix} {signatures}'

    def _pair_images(self) -> Pairing:
        images, combined = ImageIndex(self.files), Matches[Path]()
        for name in self.categories.values():
            matches = images.match_masks(self._paths_by_class[name])
            if len(matches.unused) == len(self._paths_by_class[name]) and not self.files.split:
                matches.problems.append(
                    f'No mask in {self.files.masks / name}, such as {min(matches.unused).name}, has '
                    f'the name of an image in {self.files.images}: rename them, or use --split.'
                )
            self._masks_by_class[name] = matches.entries
            combined.entries |= matches.entries
            combined.unused |= matches.unused
            combined.problems += matches.problems
            combined.ambiguous |= matches.ambiguous
        return images.require_matches(combined)


def _read_binary_mask(path: Path, size: Size) -> np.ndarray:
    codes = read_codes(path, _BINARY_MAPPING)
    if codes.shape[::-1] != size:
        raise InputError(
            f'The mask {path} is {codes.shape[1]}x{codes.shape[0]}, but its image is '
            f'{size[0]}x{size[1]}: save both at one size.'
        )
    foreground = [code for code, _ in count_codes(codes) if code not in _EMPTY_CODES]
    if len(foreground) > 1:
        raise InputError(
            f'The mask {path} holds both {format_code(foreground[0])} and '
            f'{format_code(foreground[1])}, but a mask in a class directory must hold 0 and one '
            'other value: export it with hard edges, or name its values in --classes.'
        )
    return np.isin(codes, foreground)
