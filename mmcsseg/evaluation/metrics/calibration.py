"""Expected calibration errors and the reliability plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from mmengine.evaluator import BaseMetric
from mmseg.registry import METRICS

from ...ops import UNSEEN_LOGIT
from ...utils.outputs import open_output
from ...utils.provenance import PLOT


@METRICS.register_module()
class Calibration(BaseMetric):
    """Two expected calibration errors, in percent. They cannot be compared with each other.

    ``pooledECE`` is the usual one, over all pixels. ``classECE`` is that of the self-adaptation
    paper: gaps are taken per image and true class, and averaged over classes, absent ones too.

    Args:
        bins: The number of confidence bins.
        plot: A PNG file for the reliability plot.
        **kwargs: Passed to mmengine's ``BaseMetric``.

    Attributes:
        curve: After evaluation, each bin's pixels, summed confidence and correct pixels.
    """

    default_prefix = 'calibration'

    def __init__(self, bins: int = 10, plot: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bins, self.plot = bins, plot
        self.curve: list[list[float]] = []

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            logits = sample['seg_logits']['data']
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(1)
            target = sample['gt_sem_seg']['data'].to(logits.device).flatten().long()
            max_logits, prediction = logits.max(0)
            confidence = (logits - max_logits).exp_().sum(0).reciprocal_().double()
            bin_index = ((confidence * self.bins).ceil().long() - 1).clamp_(0, self.bins - 1)
            # Ignored pixels fall beyond the table. On CUDA, a weighted bincount is not deterministic.
            size = len(logits) * self.bins
            is_correct = prediction == target
            weights = torch.stack([torch.ones_like(confidence), confidence, is_correct], 1)
            sums = weights.new_zeros(size + 1, 3)
            sums.index_add_(0, (target * self.bins + bin_index).clamp_(max=size), weights)
            table = sums[:size].T.reshape(3, -1, self.bins).cpu().numpy()
            pixels, confidences, correct_counts = table
            gaps = np.abs(confidences - correct_counts).sum(1)
            seen_count = int((logits.amax(1) > UNSEEN_LOGIT / 2).sum())
            self.results.append((gaps, pixels.sum(1), table.sum(1), seen_count))

    def compute_metrics(self, results: list) -> dict[str, float]:
        gaps, pixels, curve = (np.sum([result[i] for result in results], 0) for i in range(3))
        seen_count = results[0][3]
        self.curve = curve.tolist()
        if self.plot:
            plot_reliability({'': {'model': self.curve}}, Path(self.plot))
        return {
            'classECE': float(100 * (gaps / np.maximum(pixels, 1)).sum() / seen_count),
            'pooledECE': float(100 * np.abs(curve[1] - curve[2]).sum() / max(1, curve[0].sum())),
        }


def plot_reliability(panels: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    """Plot accuracy against confidence.

    Args:
        panels: For each panel's title, the :attr:`Calibration.curve` of each line, by name.
        path: The PNG file to write.
    """
    figure = Figure(figsize=(4 * len(panels), 4), layout='constrained')
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        axes.plot([0, 1], [0, 1], ':', color='grey')
        lines = []
        for curve in curves.values():
            pixels, confidences, correct_counts = np.array(curve)[:, np.array(curve[0]) > 0]
            lines += axes.plot(confidences / pixels, correct_counts / pixels, 'o-', markersize=3)
        axes.set(xlabel='confidence', ylabel='accuracy', xlim=(0, 1), ylim=(0, 1))
        axes.set_title(title, parse_math=False)
        for text in axes.legend(lines, list(curves), loc='upper left').get_texts():
            text.set_parse_math(False)
    with open_output(path, PLOT) as file:
        figure.savefig(file, format='png', dpi=110, metadata={'Software': 'mmcsseg'})
