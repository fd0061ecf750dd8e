"""Uniform class sampling: part of each epoch consists of equally many crops per class."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from mmengine.dataset import InfiniteSampler
from mmseg.datasets import LoadAnnotations, RandomCrop
from mmseg.registry import DATA_SAMPLERS, DATASETS

from ...utils.errors import InputError
from ..io.file_scan import scan_masks
from ..mask_folder import LoadMask


def compute_class_centers(
    labels: np.ndarray, num_classes: int, tile: int, partial_tiles: bool
) -> list[tuple[int, int, int]]:
    """Return (class, x, y) for the centroid, rounded down, of each class in each tile.

    Args:
        labels: (H, W) labels. Those from ``num_classes`` up are skipped.
        num_classes: The number of classes.
        tile: The side of a tile, in pixels.
        partial_tiles: Whether to include the incomplete tiles at the right and the bottom.
    """
    starts = (range(0, side if partial_tiles else side - tile + 1, tile) for side in labels.shape)
    centers = []
    for top, left in itertools.product(*starts):
        tile_labels = labels[top : top + tile, left : left + tile]
        rows, columns = np.indices(tile_labels.shape)
        pixels, xs, ys = (
            np.bincount(tile_labels.ravel(), weights, num_classes)[:num_classes]
            for weights in (None, columns.ravel(), rows.ravel())
        )
        centers += [
            (int(c), left + int(xs[c] // pixels[c]), top + int(ys[c] // pixels[c]))
            for c in np.flatnonzero(pixels)
        ]
    return centers


class _CropAroundCenter(RandomCrop):
    """mmseg's ``RandomCrop``, constrained to contain ``results['center']`` if that is set."""

    def crop_bbox(self, results: dict) -> tuple:
        if 'center' not in results:
            return super().crop_bbox(results)
        flip_direction = results.get('flip_direction') if results.get('flip') else None
        box = []
        for axis, direction in enumerate(('vertical', 'horizontal')):
            side, crop = results['img'].shape[axis], self.crop_size[axis]
            center = results['center'][axis] * side // results['ori_shape'][axis]
            center = side - 1 - center if flip_direction in (direction, 'diagonal') else center
            start = min(max(0, np.random.randint(center - crop, center + 1)), max(0, side - crop))
            box += [start, start + crop]
        return tuple(box)


@DATASETS.register_module()
class UniformClassDataset:
    """A dataset's images, followed by one item for each class centroid in each tile.

    Such an item is the image, with the pipeline's ``RandomCrop`` placed around the centroid.

    Args:
        dataset: The config of the dataset, whose pipeline must have a ``RandomCrop``.
        tile: The side of a tile, in pixels.
        partial_tiles: Also use the incomplete tiles at the right and the bottom. The paper does not.

    Attributes:
        items_by_class: The indices of each class's items.
    """

    def __init__(self, dataset: dict, tile: int = 1024, partial_tiles: bool = True) -> None:
        self.dataset = DATASETS.build(dataset)
        transforms = getattr(getattr(self.dataset, 'pipeline', None), 'transforms', [])
        crop = next((t for t in transforms if isinstance(t, RandomCrop)), None)
        if crop is None:
            raise InputError('UniformClassDataset needs a dataset with RandomCrop in its pipeline.')
        transforms[transforms.index(crop)] = _CropAroundCenter(
            crop.crop_size, crop.cat_max_ratio, crop.ignore_index
        )
        self.metainfo = self.dataset.metainfo
        self._centers: list[tuple[int, int, int]] = []
        self.items_by_class: list[list[int]] = [[] for _ in self.metainfo['classes']]
        for image, centers in enumerate(self._scan_centers(tile, partial_tiles)):
            for label, x, y in centers:
                self.items_by_class[label].append(len(self))
                self._centers.append((image, y, x))
        if not self._centers:
            raise InputError(
                f'No image has a labeled tile of {tile} pixels: set partial_tiles=True, or lower tile.'
            )

    def __len__(self) -> int:
        return len(self.dataset) + len(self._centers)

    def __getitem__(self, index: int) -> dict:
        if index < len(self.dataset):
            return self.dataset[index]
        image, *center = self._centers[index - len(self.dataset)]
        return self.dataset.pipeline({**self.dataset.get_data_info(image), 'center': center})

    def _scan_centers(self, tile: int, partial_tiles: bool) -> Iterator[Any]:
        dataset, num_classes = self.dataset, len(self.metainfo['classes'])
        infos = [dataset.get_data_info(index) for index in range(len(dataset))]
        by_image = {info['img_path']: info for info in infos}
        loaders = (t for t in dataset.pipeline.transforms if isinstance(t, LoadMask))
        loader = next(loaders, None) or LoadAnnotations()

        def find_centers(image: str, mask: str) -> list[tuple[int, Any]]:
            try:
                labels = loader({**by_image[image], 'seg_fields': []})['gt_seg_map']
            except OSError as error:
                raise InputError(f'The mask {mask} cannot be read ({error}).') from error
            return list(enumerate(compute_class_centers(labels, num_classes, tile, partial_tiles)))

        options = (tile, partial_tiles, num_classes, dataset.reduce_zero_label, dataset.label_map)
        pairs = [(info['img_path'], info['seg_map_path']) for info in infos]
        for scan in scan_masks(pairs, find_centers, f'centers {options} {loader!r}'):
            if isinstance(scan, InputError):
                raise scan
            yield dict(scan).values()


@DATA_SAMPLERS.register_module()
class UniformClassSampler(InfiniteSampler):
    """Samples infinitely many epochs, for an iteration-based loop.

    Args:
        dataset: A :class:`UniformClassDataset`.
        share: The fraction of an epoch that is crops around class centroids.
        **kwargs: Passed to mmengine's ``InfiniteSampler``.
    """

    def __init__(self, dataset: Any, share: float = 0.5, **kwargs: Any) -> None:
        if not isinstance(dataset, UniformClassDataset) or not 0 <= share <= 1:
            raise InputError(
                'UniformClassSampler needs a share from 0 to 1, and its dataset wrapped in '
                'UniformClassDataset.'
            )
        self.share = share
        super().__init__(dataset, **kwargs)
        self.size = len(dataset.dataset)

    def _infinite_indices(self) -> Iterator[int]:
        rng, by_class = np.random.default_rng(self.seed), self.dataset.items_by_class
        # A set too small for its number of classes would otherwise never get a crop.
        per_class = max(math.ceil(self.share), int(self.share * self.size / len(by_class)))
        min_image_count = round((1 - self.share) * self.size)
        image_count = max(self.size - per_class * len(by_class), min_image_count)
        while True:
            crops = [np.resize(rng.permutation(items), per_class) for items in by_class if items]
            epoch = np.concatenate([rng.permutation(self.size)[:image_count], *crops])
            yield from rng.permutation(epoch).tolist()
