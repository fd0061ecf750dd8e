"""Sampling exemplar images, and loading them in later steps without their dataset."""

import os
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from mmengine.dataset import Compose
from torch.utils.data import Dataset

from ..continual import Scenario, StoredImage
from ..utils.files import compute_file_digest
from .dataset_wrappers import StepTrainDataset, convert_to_input, seed_augmentation
from .samplers.seeded_batch_sampler import derive_seed
from .scenario_data import SampleRef


def sample_exemplars(
    items: Sequence[SampleRef], scenario: Scenario, step: int, per_class: int, seed: int
) -> list[StoredImage]:
    """Sample training images for each class of ``step``.

    Args:
        items: The step's images.
        scenario: The scenario of the run.
        step: The index of the step.
        per_class: The maximum number of images per class.
        seed: The seed of the run.

    Returns:
        The path of each sampled image, and its labels in this step.
    """
    generator, selected = np.random.default_rng(derive_seed(seed, step)), set()
    for name in scenario.steps[step].classes:
        candidates = [index for index, item in enumerate(items) if item.count_pixels(name)]
        selected.update(generator.permutation(candidates)[:per_class].tolist())
    pipeline = (items[0].source.image_loader, {'type': 'LoadAnnotations'})
    dataset = StepTrainDataset(items, scenario, step, pipeline)
    return [
        StoredImage(
            path=os.path.abspath(items[index].image),
            digest=compute_file_digest(items[index].image),
            step=step,
            classes=scenario.get_seen_classes(step),
            labels=torch.from_numpy(cv2.imencode('.png', dataset[index, 0][1])[1]),
        )
        for index in sorted(selected)
    ]


class ReplayDataset(Dataset):
    """A step's images followed by stored exemplars, with the same augmentation.

    Args:
        dataset: The step's training dataset.
        stored: The exemplars.
    """

    def __init__(self, dataset: StepTrainDataset, stored: Sequence[StoredImage]) -> None:
        self.dataset, self.stored = dataset, stored
        load, *transforms = dataset.transforms
        self._pipeline = Compose([load, *(t for t in transforms if 'Load' not in type(t).__name__)])

    def get_path(self, index: int) -> str:
        """Return the path of the image at ``index``."""
        count = len(self.dataset)
        return self.dataset.items[index].image if index < count else self.stored[index - count].path

    def __getitem__(self, key: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        if key[0] < len(self.dataset):
            return self.dataset[key]
        image = self.stored[key[0] - len(self.dataset)]
        table = np.arange(256, dtype=np.uint8)
        table[: len(image.classes)] = [
            self.dataset.seen_classes.index(name) for name in image.classes
        ]
        labels = table[np.asarray(cv2.imdecode(image.labels.numpy(), cv2.IMREAD_UNCHANGED))]
        seed_augmentation(key[1])
        sample = self._pipeline(
            {'img_path': image.path, 'gt_seg_map': labels, 'seg_fields': ['gt_seg_map']}
        )
        return convert_to_input(sample['img']), sample['gt_seg_map']
