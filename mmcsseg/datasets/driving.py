"""Road-scene datasets in Cityscapes' 19 classes, for training on one and testing on the others."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.datasets import BaseSegDataset, CityscapesDataset, LoadAnnotations
from mmseg.registry import DATASETS

from ..ops import IGNORE
from ..utils.errors import InputError
from .io.images import open_image

_CLASSES = CityscapesDataset.METAINFO['classes']
_COLORS = dict(zip(_CLASSES, CityscapesDataset.METAINFO['palette'], strict=True))
_RAW_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_CITYSCAPES_IDS = dict(zip(_RAW_IDS, _CLASSES, strict=True))


class DrivingDataset(BaseSegDataset):
    """Maps each mask value in ``IDS`` to its class by name, and ignores every other value.

    ``metainfo=dict(classes=...)`` may therefore select any of the classes, in any order.

    Args:
        pipeline: The transforms. ``LoadAnnotations`` is replaced by a loader that maps ``IDS``.
        **kwargs: Passed to mmseg's ``BaseSegDataset``.
    """

    METAINFO: ClassVar[dict[str, Any]] = CityscapesDataset.METAINFO
    IDS: ClassVar[dict[int, str]] = dict(enumerate(_CLASSES))
    SUFFIXES = ('.jpg', '.png')

    def __init__(self, pipeline: Sequence[Any] = (), **kwargs: Any) -> None:
        suffixes = dict(zip(('img_suffix', 'seg_map_suffix'), self.SUFFIXES, strict=True))
        super().__init__(pipeline=self.adapt_pipeline(pipeline), **{**suffixes, **kwargs})

    def adapt_pipeline(self, pipeline: Any) -> Any:
        """Return ``pipeline``, or a nested part of it, with ``LoadAnnotations`` replaced."""
        if isinstance(pipeline, list | tuple):
            return [self.adapt_pipeline(transform) for transform in pipeline]
        if isinstance(pipeline, dict) and pipeline['type'] in ('LoadAnnotations', LoadAnnotations):
            return _LoadLabels(self)
        if isinstance(pipeline, dict) and 'transforms' in pipeline:
            return {**pipeline, 'transforms': self.adapt_pipeline(pipeline['transforms'])}
        return pipeline

    @cached_property
    def labels(self) -> np.ndarray:
        """The label of each of the 256 ids."""
        classes = list(self.metainfo['classes'])
        names = map(self.IDS.get, range(256))
        return np.array([classes.index(n) if n in classes else IGNORE for n in names], np.uint8)

    def read_ids(self, path: str) -> np.ndarray:
        """Return the (H, W) uint8 ids of the mask at ``path``; for a palette PNG, its indices."""
        with open_image(path) as mask:
            if len(mask.getbands()) > 1:
                raise InputError(
                    f'The mask {path} is {mask.mode}, but {type(self).__name__} reads one id per '
                    'pixel: use the label files, not the colored or panoptic ones.'
                )
            return np.asarray(mask).clip(0, IGNORE).astype(np.uint8)


class _LoadLabels(BaseTransform):
    def __init__(self, dataset: DrivingDataset) -> None:
        self.dataset = dataset

    def transform(self, results: dict) -> dict:
        labels = cv2.LUT(self.dataset.read_ids(results['seg_map_path']), self.dataset.labels)
        fields = [*results['seg_fields'], 'gt_seg_map']
        return {**results, 'gt_seg_map': labels, 'seg_fields': fields}


@DATASETS.register_module()
class GTADataset(DrivingDataset):
    """GTA5 (Richter et al., 2016). The few pairs whose image and mask differ in size are left out."""

    IDS = _CITYSCAPES_IDS
    SUFFIXES = ('.png', '.png')

    def load_data_list(self) -> list[dict]:
        def read_size(path: str) -> tuple[int, int]:
            with open_image(path) as image:
                return image.size

        return [
            info
            for info in super().load_data_list()
            if 'seg_map_path' not in info
            or read_size(info['img_path']) == read_size(info['seg_map_path'])
        ]


@DATASETS.register_module()
class SynthiaDataset(DrivingDataset):
    """SYNTHIA-RAND-CITYSCAPES (Ros et al., 2016), in the 16 classes that it shares with Cityscapes."""

    _CLASS_NAMES = tuple(name for name in _CLASSES if name not in ('terrain', 'truck', 'train'))
    METAINFO: ClassVar[dict[str, Any]] = {
        'classes': _CLASS_NAMES,
        'palette': [_COLORS[name] for name in _CLASS_NAMES],
    }
    IDS: ClassVar[dict[int, str]] = dict(
        zip((3, 4, 2, 21, 5, 7, 15, 9, 6, 1, 10, 17, 8, 19, 12, 11), _CLASS_NAMES, strict=True)
    )
    SUFFIXES = ('.png', '.png')

    def read_ids(self, path: str) -> np.ndarray:
        """Return the red channel of an original 16-bit mask, of which Pillow would keep the high byte."""
        with open_image(path):
            channels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        if channels is not None and channels.dtype == np.uint16 and channels.ndim == 3:
            return channels[..., 2].clip(0, IGNORE).astype(np.uint8)
        return super().read_ids(path)


@DATASETS.register_module()
class WildDashDataset(DrivingDataset):
    """WildDash 2 (Zendel et al., 2022), with semantic masks."""

    IDS: ClassVar[dict[int, str]] = {**_CITYSCAPES_IDS, 34: 'car', 35: 'car', 38: 'road'}


@DATASETS.register_module()
class BDD19Dataset(DrivingDataset):
    """BDD100K's 10,000 segmented images (Yu et al., 2020)."""


@DATASETS.register_module()
class IDDDataset(DrivingDataset):
    """The India Driving Dataset (Varma et al., 2019), with masks rendered as ``csTrainId``."""

    SUFFIXES = ('_leftImg8bit.png', '_gtFine_labelcsTrainIds.png')


@DATASETS.register_module()
class Mapillary19Dataset(DrivingDataset):
    """Mapillary Vistas v1.2 (Neuhold et al., 2017)."""

    _GROUPS = (
        (13, 24, 41), (2, 15), (17,), (6,), (3,), (45, 47), (48,), (50,), (30,), (29,), (27,), (19,),
        (20, 21, 22), (55,), (61,), (54,), (58,), (57,), (52,),
    )  # fmt: skip
    IDS: ClassVar[dict[int, str]] = {
        value: name for name, group in zip(_CLASSES, _GROUPS, strict=True) for value in group
    }
