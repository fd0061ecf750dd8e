"""STAR (Chen et al., NeurIPS 2023): replay old classes as features, in their original proportions."""

from functools import partial

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce, get_world_size
from mmseg.registry import MODELS
from torch import Tensor

from ...models.utils.classifiers import get_linear_classifier
from ...models.utils.feature_extractor import HEAD_FEATURES
from ...ops import ANY_OLD
from ...ops.constants import get_index_tensor, is_in
from ...utils.validation import NonNegativeFloat
from ..context import BaseLearner
from ..feature_cache import resize_labels
from ..part import Batch, Outputs, Part, PassStage, Stage

_MAX_SAMPLED_FEATURES = 4096


@MODELS.register_module()
class PrototypeReplay(Part):
    """Replay features of old classes and the background as often as joint training would have them.

    A class's prototype is the mean and standard deviation of its features' direction and norm.

    Args:
        keep_weight: The weight of the feature distillation where the teacher predicts an old class.
        apart_weight: The weight of the loss that separates new classes from the nearest prototype.
        strength: A factor on the amount of replay.
        rereads: Whether to read the earlier steps' images once when the run starts from another
            method's checkpoint. Otherwise the classes of those steps are not replayed.
    """

    needs_teacher = True
    taps = (HEAD_FEATURES,)
    requires = ('gradients',)
    step_0 = None
    remembered = ('prototypes', 'counts', 'background_cells', 'fakes', 'repeats', 'steps_measured')

    def __init__(
        self,
        keep_weight: NonNegativeFloat = 5.0,
        apart_weight: NonNegativeFloat = 0.05,
        strength: NonNegativeFloat = 1.0,
        rereads: bool = True,
    ) -> None:
        super().__init__()
        self.keep_weight, self.apart_weight = keep_weight, apart_weight
        self.strength, self.rereads = strength, rereads
        # By class: (2, width + 1), the mean and standard deviation of the direction and, last, the norm.
        self.prototypes: dict[str, Tensor] = {}
        self.counts: dict[str, float] = {}
        self.background_cells = 0.0
        self.steps_measured = 0
        # For the current step: each class's sampled features per iteration, and the background's weight.
        self.fakes: dict[str, float] = {}
        self.repeats = 0.0
        self._stacked_prototypes: tuple[Tensor, Tensor] | None = None

    def attach(self, learner: BaseLearner) -> None:
        get_linear_classifier(learner.model, 'PrototypeReplay')

    def catch_up(self, learner: BaseLearner, step: int) -> list[PassStage]:
        is_missed = self.rereads and step >= self.steps_measured
        return [self._build_pass(learner, step)] if is_missed else []

    def before_step(self, learner: BaseLearner) -> None:
        self._stacked_prototypes = None

    def stages(self, learner: BaseLearner) -> list[Stage]:
        if learner.step == 0:
            return [self._build_pass(learner, 0)]
        histogram = torch.zeros(learner.num_old + 1, dtype=torch.float64, device=learner.device)
        count, plan = (
            partial(self._count_old_classes, learner, histogram),
            partial(self._plan_replay, learner, histogram),
        )
        counting = PassStage(count, plan, early=True, shareable=True)
        return [counting, self._build_pass(learner, learner.step)]

    def relabel(self, learner: BaseLearner, batch: Batch) -> Tensor:
        if batch.teacher is not None:
            is_background = _split_unlabeled_mask(learner, _get_targets(learner, batch)[1])[0]
            batch.weights = batch.weights / (1 + sum(self._compute_replay_weights(is_background)))
        return batch.labels

    def losses(self, learner: BaseLearner, batch: Batch) -> dict[str, Tensor]:
        if batch.teacher is None:
            return {}
        features = batch.student.taps[HEAD_FEATURES][0]
        labels, prediction = _get_targets(learner, batch)
        is_background, is_old = _split_unlabeled_mask(learner, prediction)
        sample_weight, background_weight = self._compute_replay_weights(is_background)
        errors = self._compute_false_positive_loss(
            learner, _resize_logits(batch.student).movedim(1, -1)
        )
        replay = background_weight * _masked_mean(errors, is_background)
        losses = {}
        if self.keep_weight:
            drift = (
                (features.float() - batch.teacher.taps[HEAD_FEATURES][0].float()).square().mean(1)
            )
            losses['loss_keep'] = self.keep_weight * _masked_mean(drift, is_old)
        if self.fakes:
            sampled_logits = self._sample_replay_logits(learner)
            replay = (
                replay
                + sample_weight * self._compute_false_positive_loss(learner, sampled_logits).mean()
            )
        if self.fakes and self.apart_weight:
            separation = self._compute_separation_loss(learner, features.float(), labels)
            losses['loss_apart'] = self.apart_weight * separation
        return {**losses, 'loss_replay': replay / (1 + sample_weight + background_weight)}

    def _compute_replay_weights(self, is_background: Tensor) -> tuple[float, Tensor]:
        """Return the weights of the sampled features and the repeated background; the batch's is 1."""
        sample_weight = sum(self.fakes.values()) / (is_background.numel() * get_world_size())
        return (
            self.strength * sample_weight,
            self.strength * self.repeats * is_background.float().mean(),
        )

    def _compute_false_positive_loss(self, learner: BaseLearner, logits: Tensor) -> Tensor:
        """Return the loss of (..., classes) logits whose target is none of the step's classes."""
        channels = learner.step_channels
        step_logits = logits.index_select(-1, get_index_tensor(channels, logits.device))
        if 'softmax' not in learner.capabilities:
            return F.softplus(step_logits).sum(-1)
        others = [c for c in range(logits.shape[-1]) if c not in channels]
        other_logits = logits.index_select(-1, get_index_tensor(others, logits.device))
        loss = F.softplus(step_logits.logsumexp(-1) - other_logits.logsumexp(-1))
        return loss if others else loss * 0

    def _stack_prototypes(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if self._stacked_prototypes is None:
            prototypes = torch.stack([self.prototypes[name].to(device) for name in self.fakes])
            self._stacked_prototypes = (
                prototypes,
                prototypes.new_tensor(list(self.fakes.values())) + 1e-9,
            )
        return self._stacked_prototypes

    def _sample_replay_logits(self, learner: BaseLearner) -> Tensor:
        prototypes, frequencies = self._stack_prototypes(learner.device)
        count = min(_MAX_SAMPLED_FEATURES, max(1, int(sum(self.fakes.values()))))
        mean, std = prototypes[frequencies.multinomial(count, replacement=True)].unbind(1)
        samples = mean.addcmul(std, torch.randn_like(mean))
        classifier, features = (
            get_linear_classifier(learner.model),
            samples[:, :-1] * samples[:, -1:],
        )
        return F.linear(features, classifier.weight.flatten(1), classifier.bias)

    def _compute_separation_loss(
        self, learner: BaseLearner, features: Tensor, labels: Tensor
    ) -> Tensor:
        channels = get_index_tensor(learner.step_channels, labels.device)
        members = labels.flatten() == channels[:, None]
        vectors = F.normalize(features).movedim(1, -1).flatten(0, 2)
        directions = F.normalize(members.float() @ vectors)
        old = self._stack_prototypes(features.device)[0][:, 0, :-1]
        distance = (2 - 2 * directions @ old.T).amin(1).clamp_min(1e-4).sqrt()
        return _masked_mean(1 / distance, members.any(1))

    def _count_old_classes(self, learner: BaseLearner, histogram: Tensor, batch: Batch) -> None:
        histogram += (_get_targets(learner, batch)[1].flatten() + 1).bincount(
            minlength=len(histogram)
        )

    def _plan_replay(self, learner: BaseLearner, histogram: Tensor) -> None:
        all_reduce(histogram)
        scenario, step = learner.scenario, learner.scenario.steps[learner.step]
        old_classes = scenario.get_seen_classes(learner.step - 1)
        present = dict(zip(old_classes, histogram[1:].tolist(), strict=True))
        background = present.get(scenario.background or '', 0.0)
        self.fakes = {}
        for name, count in self.counts.items():
            if name not in step.classes:
                deficit = max(0, count - present[name]) if scenario.overlapped else count
                self.fakes[name] = deficit // learner.context.epoch_length
                self.counts[name] += 0 if scenario.overlapped else present[name]
        # Where steps overlap, some of the old background is the new classes, and half of it recurs.
        overlap = 0.5 if scenario.overlapped else 0.0
        old_background = self.background_cells * max(0, 1 - 0.02 * overlap * len(step.classes))
        self.repeats = max(0, old_background / background - overlap) if background else 0.0
        self.background_cells = old_background + (1 - overlap) * background

    def _build_pass(self, learner: BaseLearner, step: int) -> PassStage:
        width = get_linear_classifier(learner.model).in_channels
        shape = (len(learner.scenario.get_seen_classes(step)), 2 * (width + 1) + 1)
        sums = torch.zeros(shape, dtype=torch.float64, device=learner.device)
        finish = partial(self._store_prototypes, learner, step, sums)
        return PassStage(partial(_add_moments, sums), finish, shareable=True)

    def _store_prototypes(self, learner: BaseLearner, step: int, sums: Tensor) -> None:
        all_reduce(sums)
        scenario = learner.scenario
        for name, row in zip(scenario.get_seen_classes(step), sums.cpu(), strict=True):
            count = float(row[-1])
            if name == scenario.background:
                self.background_cells = self.background_cells or count
            elif count:
                mean, square = (row[:-1] / count).view(2, -1)
                center = torch.cat([F.normalize(mean[:-1], dim=0), mean[-1:]])
                std = (square - 2 * center * mean + center.square()).clamp_min(0).sqrt()
                self.prototypes[name] = torch.stack([center, std]).float()
                self.counts[name] = count
        self.steps_measured = step + 1


def _add_moments(sums: Tensor, batch: Batch) -> None:
    features = batch.student.taps[HEAD_FEATURES][0]
    labels = resize_labels(batch.labels, features.shape[2:]).flatten()
    mask = labels < len(sums)
    vectors = features.movedim(1, -1).flatten(0, 2)[mask].double()
    values = torch.cat([F.normalize(vectors), vectors.norm(dim=1, keepdim=True)], 1)
    moments = F.pad(torch.cat([values, values.square()], 1), (0, 1), value=1)
    sums.index_add_(0, labels[mask], moments)


def _resize_logits(outputs: Outputs) -> Tensor:
    """Return the logits at the features' resolution: a head may upsample after the classifier."""
    size = outputs.taps[HEAD_FEATURES][0].shape[2:]
    return F.interpolate(outputs.logits.float(), size, mode='nearest-exact')


def _get_targets(learner: BaseLearner, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return (B, h, w) labels, and the teacher's class where they are unannotated, else -1."""
    assert batch.teacher is not None
    logits = _resize_logits(batch.teacher)
    labels = resize_labels(batch.labels, logits.shape[2:])
    annotated = is_in(labels, learner.step_channels)
    return labels, logits.argmax(1).masked_fill(annotated | (labels > ANY_OLD), -1)


def _split_unlabeled_mask(learner: BaseLearner, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unannotated masks where the teacher predicts background, and an old class."""
    first_class = int(learner.has_background)
    return (prediction >= 0) & (prediction < first_class), prediction >= first_class


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp_min(1)
