"""IoU after a step, from one confusion matrix over the evaluated images."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from ...continual import Scenario
from ...continual.class_names import is_removed_class


class StepIoU(BaseMetric):
    """IoU of predictions and labels that both index ``scenario.classes``.

    Args:
        scenario: The scenario of the run.
        step: The last trained step.

    Attributes:
        step_metrics: After evaluation, on the main process, the step's entry for the results.
    """

    default_prefix = 'continual'

    def __init__(self, scenario: Scenario, step: int) -> None:
        super().__init__()
        self.scenario = scenario
        self.step = step
        self.step_metrics: dict[str, Any] = {}

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        num_classes = len(self.scenario.classes)
        for sample in data_samples:
            prediction = sample['pred_sem_seg']['data']
            pairs = sample['gt_sem_seg']['data'].to(prediction) * num_classes + prediction
            # Ignored pixels fall beyond the matrix.
            counts = torch.bincount(pairs.flatten())[: num_classes**2].cpu().numpy()
            indices = np.flatnonzero(counts)
            self.results.append((sample.get('domain'), indices, counts[indices]))

    def compute_metrics(self, results: list) -> dict[str, float]:
        shape = (len(self.scenario.classes),) * 2
        by_domain: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(shape, np.int64))
        for domain, indices, counts in results:
            by_domain[domain].flat[indices] += counts
        if self.scenario.background is not None:
            background = self.scenario.classes.index(self.scenario.background)
            is_removed = list(map(is_removed_class, self.scenario.classes))
            for matrix in by_domain.values():
                matrix[:, background] += matrix[:, is_removed].sum(1)
                matrix[:, is_removed] = 0
        summary = summarize_iou(by_domain, self.scenario, self.step)
        self.step_metrics = {'scored_images': len(results), **summary}
        metrics = {'mIoU': summary['all'], 'mIoU_old': summary['old'], 'mIoU_new': summary['new']}
        return {name: round(value, 2) for name, value in metrics.items() if value is not None}


def summarize_iou(
    by_domain: Mapping[str | None, np.ndarray], scenario: Scenario, step: int
) -> dict[str, Any]:
    """Compute a step's metrics from its confusion matrices.

    "Old" means step 0's classes, background included, and "new" all later ones. If steps add
    domains and no classes, they mean the images of step 0's domains and of later ones.

    Args:
        by_domain: The (target, prediction) matrix of each domain, over ``scenario.classes``.
        scenario: The scenario of the run.
        step: The last trained step.

    Returns:
        The step's entry for the results, with IoU, precision and recall in percent.
    """
    seen, initial = scenario.get_seen_classes(step), scenario.get_seen_classes(0)
    total = np.sum(list(by_domain.values()), axis=0)

    def compute_iou(domains: Iterable[str | None]) -> dict[str, float | None]:
        matrix = sum((by_domain[domain] for domain in domains), np.zeros_like(total))
        intersection, area = matrix.diagonal(), matrix.sum(1)
        ratio = 100 * intersection / np.maximum(area + matrix.sum(0) - intersection, 1)
        rows = (scenario.classes.index(name) for name in seen)
        return {scenario.classes[row]: float(ratio[row]) if area[row] else None for row in rows}

    def compute_miou(names: Iterable[str], domains: Iterable[str] | None = None) -> float | None:
        iou = class_iou if domains is None else compute_iou(domains)
        return compute_mean(iou[name] for name in names)

    def compute_correct_fractions(counts: np.ndarray) -> dict[str, float | None]:
        rows = {name: scenario.classes.index(name) for name in reported}
        return {
            k: float(100 * total[i, i] / counts[i]) if counts[i] else None for k, i in rows.items()
        }

    class_iou = compute_iou(by_domain)
    reported = [name for name in seen if not is_removed_class(name)]
    if scenario.domains and not scenario.get_future_classes(0):
        early = [name for name in by_domain if name in scenario.steps[0].domains]
        late = [name for name in by_domain if name is not None and name not in early]
        old, new = compute_miou(seen, early), compute_miou(seen, late)
    else:
        old, new = compute_miou(initial), compute_miou(seen[len(initial) :])
    groups = {key: compute_miou(names) for key, names in scenario.get_class_groups(step).items()}
    return {
        'old': old,
        'new': new,
        'all': compute_miou(seen),
        'all_without_background': compute_miou(n for n in seen if n != scenario.background),
        'groups': {**groups, 'mean': compute_mean(groups.values())},
        'iou': {name: class_iou[name] for name in reported},
        'precision': compute_correct_fractions(total.sum(0)),
        'recall': compute_correct_fractions(total.sum(1)),
        'domains': {d: compute_miou(seen, [d]) for d in scenario.domains if d in by_domain},
        'confusion': {
            name: {scenario.classes[column]: int(row[column]) for column in np.flatnonzero(row)}
            for name, row in zip(scenario.classes, total, strict=True)
            if row.any()
        },
    }


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the ``values`` that are not None, or None if all are."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None
