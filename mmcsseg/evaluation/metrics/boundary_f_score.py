"""The boundary F-score, which measures errors at class borders that barely affect mIoU."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmengine.evaluator import BaseMetric
from mmseg.registry import METRICS
from scipy.ndimage import distance_transform_edt

from ...ops import IGNORE
from ...utils.errors import InputError

# Datasets such as VOC leave a band of about five ignored pixels along every border.
_MAX_IGNORED_DISTANCE = 3


@METRICS.register_module()
class BoundaryFScore(BaseMetric):
    """The F-score of each class's border pixels over the whole dataset, averaged over classes.

    A border pixel has a neighbor of another class. It is matched if the other map has a border
    pixel of its class within the tolerance. An ignored pixel takes the nearest true label, and is
    evaluated only if that is within 3 pixels. Classes with no true border are left out.

    Args:
        tolerances: Distances in pixels. Each gives a percentage, such as ``boundary_f_3px``.
        ignore_index: The label of ignored pixels.
        collect_device: The device on which the ranks' results are gathered.
        prefix: The prefix of the metric names.
    """

    default_prefix = ''

    def __init__(
        self,
        tolerances: Sequence[int] = (1, 3),
        ignore_index: int = IGNORE,
        collect_device: str = 'cpu',
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device, prefix)
        if not tolerances or not all(isinstance(t, int) and t >= 0 for t in tolerances):
            raise InputError(f'tolerances must be whole numbers of pixels, not {tolerances!r}.')
        self.tolerances, self.ignore_index = tolerances, ignore_index

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            prediction, target = (
                sample[key]['data'][0].long().cpu().numpy()
                for key in ('pred_sem_seg', 'gt_sem_seg')
            )
            self.results.append(self._count_matches(prediction, target))

    def compute_metrics(self, results: list) -> dict[str, float]:
        counts = np.sum(results, axis=0)
        counts = counts[counts[:, 1, 0] > 0]
        if not len(counts):
            return {}
        precision, recall = (counts[..., 1:] / np.maximum(counts[..., :1], 1)).transpose(1, 0, 2)
        f_scores = 200 * precision * recall / np.maximum(precision + recall, 1e-12)
        return {
            f'boundary_f_{tolerance}px': round(float(f_score), 2)
            for tolerance, f_score in zip(self.tolerances, f_scores.mean(0), strict=True)
        }

    def _count_matches(self, prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return (classes, 2, 1 + tolerances) counts: border pixels, then matches per tolerance.

        Axis 1 is the prediction, then the target.
        """
        num_classes = len(self.dataset_meta['classes'])
        counts = np.zeros((num_classes, 2, 1 + len(self.tolerances)), np.int64)
        is_ignored, is_valid = target == self.ignore_index, np.ones(target.shape, bool)
        if is_ignored.all():
            return counts
        if is_ignored.any():
            distance, nearest = distance_transform_edt(is_ignored, return_indices=True)
            target, is_valid = target[tuple(nearest)], distance <= _MAX_IGNORED_DISTANCE
        borders = [np.where(_find_border(m) & is_valid, m, -1) for m in (prediction, target)]
        for side, (border, other_border) in enumerate((borders, borders[::-1])):
            rows, columns = np.nonzero(border >= 0)
            labels, radius = border[rows, columns], max(self.tolerances)
            other_border = np.pad(other_border, radius, constant_values=-1)
            closest = np.full(len(rows), np.inf)
            for y, x in np.ndindex(2 * radius + 1, 2 * radius + 1):
                if (distance := np.hypot(y - radius, x - radius)) <= radius:
                    is_match = other_border[rows + y, columns + x] == labels
                    closest[is_match & (distance < closest)] = distance
            for column, limit in enumerate((np.inf, *self.tolerances)):
                counts[:, side, column] = np.bincount(labels[closest <= limit], None, num_classes)
        return counts


def _find_border(labels: np.ndarray) -> np.ndarray:
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return cv2.morphologyEx(labels.astype(np.uint16), cv2.MORPH_GRADIENT, cross) > 0
