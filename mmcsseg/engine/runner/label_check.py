"""Detection of masks in which one class also covers known classes."""

from typing import Any

import numpy as np
import torch

from ...continual import Scenario
from ...datasets.dataset_wrappers import StepTrainDataset
from ...inference.predictor import Predictor
from ...ops import ANY_OLD
from ...utils.errors import InputError

_MAX_IMAGE_COUNT = 32
# The fraction of the dominant class's pixels above which other classes are not prediction noise.
_MAX_CONFLICT_FRACTION = 0.005


def check_dominant_class(
    model: Any, dataset: StepTrainDataset, scenario: Scenario, step: int
) -> None:
    """Reject a step whose masks use a class as if it were the background.

    Training on such masks would erase the old classes that they leave unannotated.

    Args:
        model: The mmseg model with the weights of the previous step.
        dataset: The training images of ``step``.
        scenario: The scenario, whose class order the outputs of ``model`` have.
        step: The index of the step that is about to be trained.

    Raises:
        InputError: If the masks mark no pixel as unannotated, one class covers most of them, and
            ``model`` predicts in its area known classes that the dataset does not name.
    """
    named = {name for item in dataset.items for name in item.source.classes}
    unnamed = [name for name in scenario.get_seen_classes(step - 1) if name not in named]
    area = sum(
        np.prod(item.source.sizes[item.sample_index], dtype=np.int64) for item in dataset.items
    )
    pixels = dataset.count_class_pixels()
    dominant = max(pixels, key=pixels.__getitem__)
    if dominant == scenario.background or 2 * pixels[dominant] <= area or not unnamed:
        return

    predictor, counts = Predictor(model), torch.zeros(len(scenario.classes))
    for index in np.linspace(0, len(dataset) - 1, min(len(dataset), _MAX_IMAGE_COUNT)).astype(int):
        image, labels = dataset[index, 0]
        if (labels == (ANY_OLD if scenario.background is None else 0)).any():
            return
        prediction = predictor(torch.from_numpy(image.copy()).permute(2, 0, 1), labels.shape).cpu()
        covered = prediction[torch.from_numpy(labels == dataset.seen_classes.index(dominant))]
        counts += covered.bincount(minlength=len(counts))
    conflicts = {name: float(counts[scenario.classes.index(name)]) for name in unnamed}
    fraction = sum(conflicts.values()) / max(1.0, float(counts.sum()))
    if fraction > _MAX_CONFLICT_FRACTION:
        raise InputError(
            f'The masks of step {step} are ambiguous: the class {dominant!r} covers '
            f'{pixels[dominant] / area:.0%} of them, and the model predicts other known classes, '
            f'mostly {max(conflicts, key=conflicts.__getitem__)!r}, in {fraction:.1%} of that area. '
            f'If {dominant!r} is a background that means "not annotated", leave it out of the '
            'classes and pass --others unlabelled. If the masks are right, pass --cfg-options '
            'trust_masks=True.'
        )
