"""The datasets of one step, which run a dataset's own pipeline and then map its labels."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmseg.datasets import PackSegInputs
from torch.utils.data import Dataset

from ..continual import Scenario
from ..continual.class_names import find_background
from ..ops import ANY_OLD, IGNORE
from ..utils.errors import InputError
from .dataset_index import DatasetIndex
from .metainfo import ClassMetadata
from .scenario_data import SampleRef
from .transforms.loading import report_pipeline_errors


def build_label_table(
    source: DatasetIndex, labels: Mapping[str, int], other_label: int, unlabeled_label: int
) -> np.ndarray:
    """Return the (256,) lookup table from the labels of ``source`` to those of a step.

    Args:
        source: The dataset.
        labels: The new label of each class name.
        other_label: The new label of the classes that ``labels`` lacks.
        unlabeled_label: The new label of ``ANY_OLD``.
    """
    table = np.full(256, IGNORE, dtype=np.uint8)
    table[: len(source.classes)] = [labels.get(name, other_label) for name in source.classes]
    table[ANY_OLD] = unlabeled_label
    # LoadAnnotations casts to uint8, so a negative ignore_index wraps around.
    if 0 <= source.ignore_index < len(table) or source.ignore_index % 256 >= len(source.classes):
        table[source.ignore_index % 256] = IGNORE
    return table


def convert_to_input(image: np.ndarray) -> np.ndarray:
    """Return a pipeline's image as (H, W, C), in uint8 or else float32, which torch supports."""
    return np.atleast_3d(image if image.dtype == np.uint8 else image.astype(np.float32, copy=False))


def seed_augmentation(seed: int) -> None:
    """Seed every generator that a transform may draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class StepTrainDataset(Dataset):
    """Maps an (index, augmentation seed) key to an (H, W, C) image and its (H, W) labels.

    The step's classes get their training channel. All others become background or, if there is
    none, ``ANY_OLD``.

    Args:
        items: The step's images.
        scenario: The scenario of the run.
        step: The index of the step.
        pipeline: The transforms to use in place of the datasets' own.
    """

    def __init__(
        self,
        items: Sequence[SampleRef],
        scenario: Scenario,
        step: int,
        pipeline: Sequence[dict] | None = None,
    ) -> None:
        self.items = items
        self.seen_classes = seen = scenario.get_seen_classes(step)
        labels = {name: seen.index(name) for name in scenario.steps[step].classes}
        other_label = ANY_OLD if scenario.background is None else 0
        self._readers: dict[DatasetIndex, tuple[Any, np.ndarray]] = {}
        for source in dict.fromkeys(item.source for item in items):
            # Packing would only turn bytes into int64 tensors that are slow to pass between processes.
            transforms = source.dataset.pipeline.transforms
            transforms = [t for t in transforms if not isinstance(t, PackSegInputs)]
            table = build_label_table(source, labels, other_label, other_label)
            self._readers[source] = source.copy_with_pipeline(pipeline or transforms), table

    def __len__(self) -> int:
        return len(self.items)

    @property
    def transforms(self) -> list[Any]:
        """The transforms of the first image's dataset, without ``PackSegInputs``."""
        return self._readers[self.items[0].source][0].pipeline.transforms

    def count_class_pixels(self) -> dict[str, int]:
        """Return the pixel count of each seen class in the step's labels, before augmentation."""
        totals = np.zeros(256, dtype=np.int64)
        for source, sample_index in self.items:
            _, table = self._readers[source]
            np.add.at(totals, table[: len(source.classes)], source.pixels[sample_index])
        return dict(zip(self.seen_classes, totals.tolist(), strict=False))

    def __getitem__(self, key: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        index, seed = key
        seed_augmentation(seed)
        source, sample_index = self.items[index]
        dataset, table = self._readers[source]
        with report_pipeline_errors(source.images[sample_index]):
            sample = dataset[sample_index]
        if 'img' not in sample or 'gt_seg_map' not in sample:
            raise InputError(
                f'The pipeline of {source.config_key} must load the image and its annotations, and '
                'pack them with PackSegInputs.'
            )
        labels = cv2.LUT(sample['gt_seg_map'].astype(np.uint8), table)
        return convert_to_input(sample['img']), labels


class StepEvalDataset(Dataset):
    """Returns mmseg's packed samples, with labels that index ``scenario.classes``.

    Args:
        items: The images to evaluate.
        scenario: The scenario of the run.
        step: The last trained step.
        class_metadata: The mask value and color of each class.
        pipeline: The transforms to use in place of the datasets' own.
        ignore_future: Ignore the classes of later steps instead of counting them as background.
    """

    def __init__(
        self,
        items: Sequence[SampleRef],
        scenario: Scenario,
        step: int,
        class_metadata: Mapping[str, ClassMetadata],
        pipeline: Sequence[dict] | None = None,
        ignore_future: bool = False,
    ) -> None:
        self.items = items
        self.metainfo = build_dataset_meta(class_metadata)
        self._domains = scenario.domains
        labels = {name: scenario.classes.index(name) for name in scenario.get_seen_classes(step)}
        background = None if scenario.background is None else labels[scenario.background]
        other_label = IGNORE if ignore_future or background is None else background
        self._readers: dict[DatasetIndex, tuple[Any, np.ndarray]] = {}
        for source in dict.fromkeys(item.source for item in items):
            # The dataset may spell the background differently from the scenario.
            alias = find_background(source.classes)
            aliases = {} if alias is None or background is None else {alias: background}
            table = build_label_table(source, aliases | labels, other_label, IGNORE)
            self._readers[source] = source.copy_with_pipeline(pipeline), table

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        source, sample_index = self.items[index]
        dataset, table = self._readers[source]
        with report_pipeline_errors(source.images[sample_index]):
            packed = dataset[sample_index]
        samples = packed['data_samples']
        for sample in samples if isinstance(samples, list) else [samples]:
            target = sample.gt_sem_seg.data
            target.copy_(torch.from_numpy(table.take(target.numpy())))
            sample.set_metainfo({'domain': source.get_domain(sample_index, self._domains)})
        return packed


def build_dataset_meta(class_metadata: Mapping[str, ClassMetadata]) -> dict[str, list]:
    """Return mmseg's ``classes`` and ``palette``, and the mask ``values``, of ``class_metadata``."""
    return {
        'classes': list(class_metadata),
        'palette': [list(metadata.color) for metadata in class_metadata.values()],
        'values': [metadata.value for metadata in class_metadata.values()],
    }


def get_class_metadata(meta: dict[str, list]) -> dict[str, ClassMetadata]:
    """Return the metadata of each class in a checkpoint's ``dataset_meta``, in output order."""
    entries = zip(meta['classes'], meta['values'], meta['palette'], strict=True)
    return {name: ClassMetadata(value, tuple(color)) for name, value, color in entries}
