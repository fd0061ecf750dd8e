"""An mmseg dataset with validated files and the pixel count of each class in each image."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import Compose
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from ..compat import read_file_list
from ..ops import IGNORE
from ..utils.config_loading import iterate_dicts
from ..utils.errors import InputError
from .driving import DrivingDataset
from .io.file_scan import scan_masks
from .io.intensity import IntensityRange, IntensityStatistics, find_intensity_mismatches
from .io.label_mapping import format_code
from .io.masks import count_codes, read_values
from .mask_folder import MaskFolder, check_aspect_ratio, select_config_classes
from .metainfo import get_dataset_class, reduces_zero_label
from .transforms.loading import LoadImage, get_image_loader, is_image_loader


class DatasetIndex:
    """The index of one dataset that is not a wrapper.

    Args:
        config: The dataset's config.
        config_key: The name of that config in error messages.

    Attributes:
        classes: The name of each label that the dataset's pipeline gives.
        pixels: (images, classes) pixel counts.
        image_loader: The config of the transform that loads its images.
        sizes: The (width, height) of each readable image, by index.
        images: The path of each image.
        masks: The path of each mask.
        values: The values that occur in its masks.
        intensities: The statistics of each image of more than 8 bits, by path.
        intensity_range: The range with which those images are read.
        problems: Everything that is wrong with its files.
    """

    def __init__(self, config: Mapping[str, Any], config_key: str) -> None:
        self.config_key = config_key
        self.reduces_zero_label = reduces_zero_label(config)
        self._check_pipeline(config.get('pipeline'))
        self.dataset = _build_dataset(config, config_key)
        self.classes: tuple[str, ...] = tuple(self.dataset.metainfo['classes'])
        self.ignore_index: int = getattr(self.dataset, 'ignore_index', IGNORE)
        infos = [self.dataset.get_data_info(index) for index in range(len(self.dataset))]
        if infos and 'seg_map_path' not in infos[0]:
            raise InputError(f'{config_key} has no masks: set its data_prefix.seg_map_path.')
        self.images: list[str] = [info['img_path'] for info in infos]
        self.masks: list[str] = [info['seg_map_path'] for info in infos]

        self.image_loader = get_image_loader(config.get('pipeline'))
        infos_by_image = dict(zip(self.images, infos, strict=True))
        scan_pair = partial(self._scan_pair, LoadImage(self.image_loader), infos_by_image)
        pairs = list(zip(self.images, self.masks, strict=True))
        scans = scan_masks(pairs, scan_pair, f'{self.image_loader} {self._describe_mask_reader()}')
        unreadable = [scan for scan in scans if isinstance(scan, InputError)]
        readable = {i: scan for i, scan in enumerate(scans) if not isinstance(scan, InputError)}
        counts = {i: dict(scan['counts']) for i, scan in readable.items()}
        self.sizes = {i: tuple(scan['size']) for i, scan in readable.items()}
        self.values: set[int] = set().union(*counts.values())
        self.intensities = {
            self.images[i]: IntensityStatistics._make(scan['intensity'])
            for i, scan in readable.items()
            if scan['intensity']
        }
        self.intensity_range: IntensityRange | None = None
        counts_by_mask = {self.masks[i]: entry for i, entry in counts.items()}
        self.problems = self._find_file_problems(unreadable, counts_by_mask)
        self.pixels = np.zeros((len(infos), len(self.classes)), dtype=np.int64)
        for index, entry in counts.items():
            for value, count in entry.items():
                if (label := self._get_label(value)) is not None and label < len(self.classes):
                    self.pixels[index, label] += count

    def contains_classes(self, names: Sequence[str]) -> np.ndarray:
        """Return for each image whether it contains one of the classes ``names``."""
        return self.pixels[:, np.isin(self.classes, names)].sum(axis=1) > 0

    def get_domain(self, index: int, domains: Sequence[str]) -> str | None:
        """Return the one of ``domains`` that names a parent directory of an image or prefixes its name."""
        if not domains:
            return None
        root = self.dataset.data_root or os.path.dirname(self.dataset.data_prefix['img_path'])
        path = Path(os.path.relpath(self.images[index], root or '.'))
        in_directory = [name for name in domains if name in path.parent.parts]
        in_name = [name for name in domains if re.match(rf'{re.escape(name)}[\W_]', path.name)]
        return max(in_directory or in_name, key=len, default=None)

    def copy_with_pipeline(self, transforms: Sequence[Any] | None = None) -> BaseSegDataset:
        """Return a shallow copy of the dataset that uses ``LoadImage``, and ``transforms`` if given."""
        dataset = copy.copy(self.dataset)
        adapted = self._adapt_pipeline(transforms or dataset.pipeline.transforms)
        dataset.pipeline = Compose(
            [LoadImage(t, self.intensity_range) if is_image_loader(t) else t for t in adapted]
        )
        return dataset

    def find_problems(self) -> list[InputError]:
        """Return :attr:`problems`, and those with :attr:`intensity_range`."""
        return self.problems + self.find_intensity_problems()

    def find_intensity_problems(self) -> list[InputError]:
        """Return an error for each image that does not fit :attr:`intensity_range`."""
        if self.intensity_range is None:
            return []
        return list(find_intensity_mismatches(self.intensities, self.intensity_range).values())

    def describe_unusable_masks(self) -> str | None:
        """Return why the masks, taken together, are unusable for training; None if they are usable."""
        values = ' and '.join(map(format_code, sorted(self.values)[:12]))
        if len({self._get_label(value) for value in self.values}) == 1:
            return f'hold only {values}, so all pixels have the same label: check their export'
        if self.values == {0, IGNORE} and self._get_label(IGNORE) == IGNORE:
            return (
                f'hold only {values}, and 255 is ignored: save the classes as 0 and 1, or use '
                "type='MaskFolder' with classes='0=background,255=NAME'"
            )
        return None

    def _adapt_pipeline(self, transforms: Sequence[Any]) -> Sequence[Any]:
        return transforms

    def _check_pipeline(self, pipeline: Any) -> None:
        for transform in iterate_dicts(pipeline):
            value = transform.get('reduce_zero_label')
            if value is not None and bool(value) != self.reduces_zero_label:
                raise InputError(
                    f'The pipeline of {self.config_key} has reduce_zero_label={value}, but the dataset '
                    f'has reduce_zero_label={self.reduces_zero_label}: remove it from '
                    'LoadAnnotations, and set it on the dataset alone.'
                )

    def _scan_pair(
        self, loader: LoadImage, data_infos: Mapping[str, dict], image_path: str, mask_path: str
    ) -> dict[str, Any]:
        """Check one pair of files, and return the image's size and statistics and the mask's counts."""
        info = loader.inspect_image(data_infos[image_path])
        mask = self._read_mask(mask_path, image_path, info.size)
        mask_size = mask.shape[::-1]
        if mask_size != info.size:
            remedy = ': save both at one size'
            if mask.shape == info.size:
                remedy = ' once its EXIF rotation, if any, is applied: rotate the mask to match'
            raise InputError(
                f'The mask {mask_path} is {mask_size[0]}x{mask_size[1]}, but its image '
                f'{Path(image_path).name} is {info.size[0]}x{info.size[1]}{remedy}.'
            )
        return {**info._asdict(), 'counts': count_codes(mask)}

    def _read_mask(self, path: str, image_path: str, image_size: tuple[int, int]) -> np.ndarray:
        return read_values(path)

    def _describe_mask_reader(self) -> str:
        """Return what identifies :meth:`_read_mask` in the scan cache."""
        return ''

    def _get_label(self, value: int) -> int | None:
        """Return the label that ``LoadAnnotations`` gives a mask ``value``; None if it is no class."""
        if self.reduces_zero_label:
            value = IGNORE if value in (0, IGNORE) else value - 1
        label = (getattr(self.dataset, 'label_map', None) or {}).get(value, value)
        if label in (IGNORE, self.ignore_index):
            return IGNORE
        return label if 0 <= label < len(self.classes) else None

    def _find_file_problems(
        self, unreadable: list[InputError], counts: Mapping[str, Mapping[int, int]]
    ) -> list[InputError]:
        return unreadable + [
            InputError(
                f'The mask {mask} holds the value {", ".join(unknown[:5])}, which is none of the '
                f'{len(self.classes)} classes of {self.config_key} and not its ignore_index, '
                f'{self.ignore_index}.'
            )
            for mask, values in counts.items()
            if (unknown := [str(value) for value in values if self._get_label(value) is None])
        ]


class MaskFolderIndex(DatasetIndex):
    """The index of a :class:`MaskFolder`, whose label mapping determines how masks are read."""

    def _adapt_pipeline(self, transforms: Sequence[Any]) -> Sequence[Any]:
        return self.dataset.adapt_pipeline(transforms)

    def _read_mask(self, path: str, image_path: str, image_size: tuple[int, int]) -> np.ndarray:
        return self.dataset.read_mask(path)

    def _describe_mask_reader(self) -> str:
        return repr(self.dataset.mask_loader)

    def _get_label(self, value: int) -> int | None:
        return self.dataset.label_mapping.get_label(value)

    def _find_file_problems(
        self, unreadable: list[InputError], counts: Mapping[str, Mapping[int, int]]
    ) -> list[InputError]:
        return self.dataset.problems + unreadable + self.dataset.find_code_problems(counts)


class AnnotationIndex(MaskFolderIndex):
    """The index of a :class:`MaskFolder` over a labeling tool's export. Its values are labels."""

    def describe_unusable_masks(self) -> str | None:
        if len(self.values) == 1:
            return 'give all pixels the same label: check their export'
        return None

    def _read_mask(self, path: str, image_path: str, image_size: tuple[int, int]) -> np.ndarray:
        labels = self.dataset.annotations.read_labels(image_path, image_size)
        check_aspect_ratio(labels, f'of {image_path}')
        return labels

    def _get_label(self, value: int) -> int | None:
        return value

    def _find_file_problems(
        self, unreadable: list[InputError], counts: Mapping[str, Mapping[int, int]]
    ) -> list[InputError]:
        problems = self.dataset.problems + unreadable
        # An unreadable file may hold the class that seems to be absent.
        if self.dataset.require_classes and not problems:
            problems += self.dataset.annotations.find_absent_classes(self.values)
        return problems


class DrivingIndex(DatasetIndex):
    """The index of a :class:`DrivingDataset`, which has its own mask reader."""

    def _adapt_pipeline(self, transforms: Sequence[Any]) -> Sequence[Any]:
        return self.dataset.adapt_pipeline(transforms)

    def _read_mask(self, path: str, image_path: str, image_size: tuple[int, int]) -> np.ndarray:
        return self.dataset.read_ids(path)

    def _describe_mask_reader(self) -> str:
        return type(self.dataset).__name__

    def _get_label(self, value: int) -> int | None:
        return int(self.dataset.labels[value])


def build_dataset_index(config: Mapping[str, Any], config_key: str) -> DatasetIndex:
    """Build, scan and validate the dataset of ``config``; ``config_key`` names it in errors."""
    if issubclass(get_dataset_class(config), DrivingDataset):
        return DrivingIndex(config, config_key)
    if not issubclass(get_dataset_class(config), MaskFolder):
        return DatasetIndex(config, config_key)
    _, annotations = select_config_classes(config)
    return (AnnotationIndex if annotations else MaskFolderIndex)(config, config_key)


def _build_dataset(config: Mapping[str, Any], config_key: str) -> BaseSegDataset:
    _check_paths(config, config_key)
    dataset = DATASETS.build({**config, 'lazy_init': True})
    try:
        read_file_list(dataset)
    except ValueError as error:
        if dataset.data_list:
            raise
        # mmengine fails while serializing an empty list.
        directory = dataset.data_prefix.get('img_path')
        raise InputError(
            f'{config_key} finds no *{dataset.img_suffix} image in {directory}.'
        ) from error
    return dataset


def _check_paths(config: Mapping[str, Any], config_key: str) -> None:
    root = config.get('data_root') or ''
    paths = {'data_root': root}
    for key, prefix in (config.get('data_prefix') or {}).items():
        paths[f'data_prefix.{key}'] = os.path.join(root, prefix or '')
    if config.get('ann_file'):
        paths['ann_file'] = os.path.join(root, config['ann_file'])
    for key, path in paths.items():
        if path and not os.path.exists(path):
            raise InputError(f'{path} does not exist: correct {config_key}.{key}.')
