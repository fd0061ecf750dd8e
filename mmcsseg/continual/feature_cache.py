"""Cached feature vectors of a frozen model, with the classes that each may have."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import ANY_OLD
from ..ops.score_fusion import apply_cross_weights
from .context import BaseLearner
from .scenario import Scenario


def resize_labels(labels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (B, H, W) labels to (B, *size), sampling the center of each output pixel."""
    return F.interpolate(labels[:, None].byte(), tuple(size), mode='nearest-exact')[:, 0].long()


@dataclass
class FeatureCache:
    """One row for each sampled feature position.

    Attributes:
        logits, features: The concatenated outputs of all branches.
        allowed: (rows, classes), whether the row may have each class.
        branch: The branch of the step that annotated the row with a class; -1 if it is unannotated.
        image, step: The index of the row's image, and that image's step.
        weight: The row's probability if a class is sampled first, then an image that contains it.
    """

    logits: Tensor
    features: Tensor
    allowed: Tensor
    branch: Tensor
    image: Tensor
    step: Tensor
    weight: Tensor

    def __getitem__(self, rows: Tensor) -> 'FeatureCache':
        return FeatureCache(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def from_images(
        cls, images: Sequence[tuple], learner: BaseLearner, unannotated: str, confidence: float
    ) -> 'FeatureCache':
        """Build the cache from each image's (index, step, logits, features, labels)."""
        layer, scenario = learner.model.fusion, learner.scenario
        device, num_classes = layer.cross.device, layer.num_classes
        _, steps, *columns = zip(*images, strict=True)
        logits, features, labels = (torch.cat(column).to(device) for column in columns)
        image = torch.repeat_interleave(torch.tensor([len(x) for x in columns[2]], device=device))
        step = torch.tensor(steps, device=device)[image]

        is_annotated = labels != (ANY_OLD if scenario.background is None else 0)
        is_annotated &= labels < num_classes
        targets = F.one_hot(labels * is_annotated, num_classes).bool() & is_annotated[:, None]
        candidates = _get_candidate_classes(scenario, learner.step, unannotated).to(device)[step]
        pooled = layer.pool(apply_cross_weights(logits, features, layer.cross * 0))
        probability, prediction = pooled.masked_fill(~candidates, -torch.inf).softmax(1).max(1)
        candidates = torch.where(
            (probability >= confidence)[:, None],
            F.one_hot(prediction, num_classes).bool(),
            candidates,
        )
        allowed = torch.where(is_annotated[:, None], targets, candidates)

        branch_steps = torch.stack([branch.step for branch in learner.model.branches])
        branch = torch.where(is_annotated, (branch_steps <= step[:, None]).sum(1), -1)
        presence = logits.new_zeros(len(images), num_classes)
        presence.index_add_(0, image, targets.float()).clamp_(max=1)
        image_weight = (presence / presence.sum(0).clamp_min(1)).sum(1).clamp_min(1 / len(images))
        weight = (image_weight / image.bincount(minlength=len(images)))[image]
        return cls(logits, features, allowed, branch, image, step, weight)[allowed.any(1)]

    def split(self, fraction: float) -> tuple['FeatureCache', 'FeatureCache']:
        """Return the training rows, and those of an evenly spaced ``fraction`` of each step's images."""
        is_held_out = torch.zeros_like(self.image, dtype=torch.bool)
        for step in self.step.unique():
            in_step = self.step == step
            index = self.image[in_step].unique(return_inverse=True)[1]
            is_held_out[in_step] = (index > 0) & ((index + 1) * fraction).floor().gt(
                (index * fraction).floor()
            )
        return self[~is_held_out], self[is_held_out]


def _get_candidate_classes(scenario: Scenario, last_step: int, unannotated: str) -> Tensor:
    """Return (steps, classes): which classes an unannotated position of each step may have."""
    seen, rows = scenario.get_seen_classes(last_step), []
    for step in range(last_step + 1):
        if scenario.background is None or (unannotated == 'any' and scenario.overlapped):
            # Without a background, step 0's unannotated positions can only have later classes.
            possible = set(seen)
        elif unannotated == 'background':
            possible = {scenario.background}
        else:
            possible = set(scenario.get_seen_classes(step))
        rows.append([name in possible - {*scenario.steps[step].classes} for name in seen])
    return torch.tensor(rows)
