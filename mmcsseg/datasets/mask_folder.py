"""A directory of images with their masks or annotations as an mmseg dataset."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.logging import print_log
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from ..ops import IGNORE
from ..utils.errors import InputError
from .io.annotations.selection import SelectedAnnotations, select_classes
from .io.blending import has_blended_edges
from .io.file_pairing import DatasetFiles, pair_files
from .io.images import read_pixels
from .io.label_mapping import TRANSPARENT, LabelMapping, format_code
from .io.masks import convert_codes, count_codes, read_codes
from .transforms.loading import LoadImage, is_image_loader

# At the smallest size of ``learn``, the short side of a more elongated image is resized to 0 pixels.
MAX_ASPECT_RATIO = 256


@DATASETS.register_module()
class MaskFolder(BaseSegDataset):
    """The dataset of the ``--images`` and ``--masks`` flags (see docs/own-data.md).

    Args:
        images: The image directory.
        masks: The mask directory, or a labeling tool's export (see docs/annotations.md).
        classes: ``'1=road,2=car'`` or ``{1: 'road', '#ff0000': 'crack'}``. For an export that names
            its classes, this selects them by name and sets their values; by default all are used.
        split: A text file that lists the images to use; by default all.
        ignore: The mask value, or an export's category, to ignore; by default 255, unless
            ``classes`` names it.
        others: The meaning of unnamed values: ``'background'``, ``'unlabelled'`` (any old class)
            or ``'ignore'``. By default they are errors, or background in an export.
        pipeline: The transforms. mmseg's image and annotation loaders are replaced by mmcsseg's.
        mask_suffix: The end of the stems of the masks to use; by default it is inferred.
        line_width: The width of LabelMe lines in pixels; by default 10.
        require_classes: Whether a class without pixels is an error.
        **kwargs: Passed to mmseg's ``BaseSegDataset``.

    Attributes:
        annotations: The export; None if the masks are read by value.
        problems: An error for each cause of unpaired files.
    """

    def __init__(
        self,
        images: str | Path,
        masks: str | Path,
        classes: str | Mapping[int | str, str] | None = None,
        split: str | Path | None = None,
        ignore: int | str | None = None,
        others: str | None = None,
        pipeline: Sequence[dict] = (),
        mask_suffix: str | None = None,
        line_width: int | None = None,
        require_classes: bool = True,
        **kwargs: Any,
    ) -> None:
        files = DatasetFiles.from_options(images, masks, split, mask_suffix)
        self.label_mapping, self.annotations = select_classes(
            files, classes, ignore, others, line_width
        )
        self.mask_loader = LoadMask(self.label_mapping, self.annotations)
        self._ignores_by_default = ignore is None and self.label_mapping.ignore == IGNORE
        self.masks, self.require_classes = files.masks, require_classes
        pairing = self.annotations.source.pairing if self.annotations else pair_files(files)
        self._pairs, self.problems = pairing.pairs, pairing.problems
        for note in pairing.notes:
            print_log(note, 'current', logging.WARNING)
        super().__init__(
            data_prefix={'img_path': str(images)},
            metainfo={'classes': self.label_mapping.classes},
            pipeline=self.adapt_pipeline(pipeline),
            serialize_data=False,
            **kwargs,
        )

    def adapt_pipeline(self, pipeline: Sequence[Any]) -> list[Any]:
        """Return ``pipeline`` with mmseg's image and annotation loaders replaced."""

        def adapt_transform(transform: Any) -> Any:
            if is_image_loader(transform):
                return LoadImage(transform) if isinstance(transform, dict) else transform
            is_mask_loader = isinstance(transform, dict) and transform['type'] == 'LoadAnnotations'
            return self.mask_loader if is_mask_loader else transform

        return list(map(adapt_transform, pipeline))

    def load_data_list(self) -> list[dict]:
        return [
            {'img_path': str(image), 'seg_map_path': str(mask), 'seg_fields': []}
            for image, mask in self._pairs.items()
        ]

    def read_mask(self, path: str) -> np.ndarray:
        """Check the mask at ``path``, and return its (H, W) codes."""
        mapping, codes = self.label_mapping, read_codes(path, self.label_mapping)
        check_aspect_ratio(codes, path)
        explicit = {0, TRANSPARENT, mapping.ignore, *mapping.names}
        unnamed = [code for code, _ in count_codes(codes) if code not in explicit]
        if has_blended_edges(codes, unnamed):
            raise InputError(
                f'The mask {path} has {len(unnamed)} intermediate values at its edges, from '
                'anti-aliasing, interpolation or lossy compression: export it again with hard '
                'edges, or set a threshold, as in --classes 0-127=background,128-255=NAME.'
            )
        return codes

    def find_code_problems(self, counts: Mapping[str, Mapping[int, int]]) -> list[InputError]:
        """Return the problems with ``counts``, the pixel count of each code in each mask."""
        return list(map(InputError, self._describe_code_problems(counts)))

    def _describe_code_problems(self, counts: Mapping[str, Mapping[int, int]]) -> Iterator[str]:
        mapping, present = self.label_mapping, set().union(*counts.values())
        if IGNORE in present and present <= {0, IGNORE} and IGNORE not in mapping.names:
            name = next(name for name in mapping.classes if name != mapping.background)
            example = next(mask for mask, codes in counts.items() if IGNORE in codes)
            yield (
                f'The masks in {self.masks}, such as {Path(example).name}, hold only 0 and 255, '
                f'and 255 is ignored unless it is named: use --classes "0=background,255={name}".'
            )
            return
        pixels = sum(map(Counter, counts.values()), Counter[int]())
        background = sum(n for code, n in pixels.items() if mapping.get_label(code) == 0)
        if mapping.background and self._ignores_by_default and pixels[IGNORE] > 10 * background:
            yield (
                f'The masks in {self.masks} are white, or 255, where a background would be, and '
                '255 is ignored: add 255=background to --classes, or confirm with --ignore 255.'
            )
        for mask, codes in counts.items():
            if unnamed := [code for code in codes if mapping.get_label(code) is None]:
                yield (
                    f'The mask {mask} holds {_format_codes(unnamed)}, which --classes does not name: '
                    f'add {format_code(unnamed[0])}=NAME, or --others background, unlabelled or ignore.'
                )
        checked_names = {mapping.background, *map(mapping.names.get, present)}
        for code, name in mapping.names.items():
            if self.require_classes and counts and name not in checked_names:
                checked_names.add(name)
                yield (
                    f'No mask in {self.masks} has a pixel of {format_code(code)}={name}; they hold '
                    f'{_format_codes(sorted(present))}: correct --classes.'
                )


class LoadMask(BaseTransform):
    """Loads the labels of a :class:`MaskFolder` sample, from its mask or its ``annotations``."""

    def __init__(self, mapping: LabelMapping, annotations: SelectedAnnotations | None) -> None:
        self.mapping, self.annotations = mapping, annotations

    def __repr__(self) -> str:
        """Return what determines the labels, besides the files. It is a key of the scan cache."""
        if not self.annotations:
            return repr(self.mapping)
        return f'{self.annotations.source.get_cache_key()} {self.annotations.labels}'

    def transform(self, results: dict) -> dict:
        if self.annotations:
            height, width = results.get('ori_shape') or read_pixels(results['img_path']).shape[:2]
            labels = self.annotations.read_labels(results['img_path'], (width, height))
        else:
            codes = read_codes(results['seg_map_path'], self.mapping)
            labels = convert_codes(codes, lambda code: self.mapping.get_label(code) or 0)
        fields = [*results['seg_fields'], 'gt_seg_map']
        return {**results, 'gt_seg_map': labels, 'seg_fields': fields}


def select_config_classes(
    config: Mapping[str, Any],
) -> tuple[LabelMapping, SelectedAnnotations | None]:
    """Return the label mapping and the annotations of a :class:`MaskFolder` config."""
    paths = (config['images'], config['masks'], config.get('split'), config.get('mask_suffix'))
    options = map(config.get, ('classes', 'ignore', 'others', 'line_width'))
    return select_classes(DatasetFiles.from_options(*paths), *options)


def check_aspect_ratio(mask: np.ndarray, path: str) -> None:
    """Raise an InputError if ``mask``, read from ``path``, is too elongated to be resized."""
    if max(mask.shape) > MAX_ASPECT_RATIO * min(mask.shape):
        raise InputError(
            f'The mask {path} is {mask.shape[1]}x{mask.shape[0]}, but the limit of the aspect '
            f'ratio is {MAX_ASPECT_RATIO}:1: cut the image and its mask into tiles.'
        )


def _format_codes(codes: Sequence[int]) -> str:
    text = ', '.join(map(format_code, codes[:12]))
    return f'{text} and {len(codes) - 12} more' if len(codes) > 12 else text
