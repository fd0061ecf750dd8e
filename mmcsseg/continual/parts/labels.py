"""Parts that define the label policy for unannotated pixels.

A step's masks mark such pixels as background or, if the data has none, as ``ANY_OLD``.
"""

from functools import partial

import torch
from mmengine.dist import all_reduce
from mmseg.registry import MODELS
from torch import Tensor

from ...ops import ANY_OLD, IGNORE, UNSEEN_LOGIT, pseudo_labels
from ...ops.constants import get_index_tensor, is_in
from ...utils.validation import PositiveInt
from ..context import BaseLearner
from ..feature_cache import resize_labels
from ..part import Batch, Part, PassStage, Stage

# The distance of a corrected logit from all others: a factor of about 50 in probability.
_MARGIN = 4.0


@MODELS.register_module()
class PlainLabels(Part):
    """Use the masks unchanged: background is background, and unannotated pixels are ignored."""

    provides = ('labels',)
    step_0 = None

    def relabel(self, learner: BaseLearner, batch: Batch) -> Tensor:
        return batch.labels.masked_fill(batch.labels == ANY_OLD, IGNORE)


@MODELS.register_module()
class UnbiasedLabels(Part):
    """MiB's label policy: a background pixel may belong to any old class.

    An old class that the step annotates again is the exception: its masks are complete, so they
    override the labels and the teacher's logits wherever a network contradicts them.
    """

    provides = ('labels',)
    requires = ('softmax',)
    step_0 = None

    def relabel(self, learner: BaseLearner, batch: Batch) -> Tensor:
        scenario = learner.scenario
        labels = batch.labels
        if scenario.background is not None and scenario.has_unlabeled_old_classes(learner.step):
            labels = labels.masked_fill(labels == 0, ANY_OLD)
        returning = _get_returning_channels(learner)
        # A step that adds a domain annotates every class again, but corrects none.
        if not returning or scenario.steps[learner.step].domains:
            return labels
        if len(returning) < learner.num_old:
            labels = _label_false_positives(labels, batch, returning, learner.num_old)
        if batch.teacher is not None:
            batch.teacher.logits = _correct_logits(batch.teacher.logits, labels, returning)
        return labels


@MODELS.register_module()
class PseudoLabels(Part):
    """PLOP's label policy: an unannotated pixel gets the teacher's class, or is ignored if uncertain.

    A no-gradient pass before training computes each class's threshold, its median uncertainty.

    Args:
        adaptive: Whether to weight each image's loss by the fraction of its unannotated pixels that
            got a pseudo-label.
        batch_size: The batch size of the pass.
    """

    needs_teacher = True
    provides = ('labels',)
    requires = ('softmax',)
    step_0 = None
    remembered = ('thresholds',)

    def __init__(self, adaptive: bool = True, batch_size: PositiveInt = 8) -> None:
        super().__init__()
        self.adaptive, self.batch_size = adaptive, batch_size
        self.thresholds = torch.empty(0)

    def stages(self, learner: BaseLearner) -> list[Stage]:
        if not learner.scenario.has_unlabeled_old_classes(learner.step):
            return []
        shape = (learner.num_old, pseudo_labels.BINS)
        counts = torch.zeros(shape, dtype=torch.int64, device=learner.device)
        observe = partial(self._update_histogram, learner, counts)
        finish = partial(self._set_thresholds, counts)
        return [PassStage(observe, finish, early=True, batch_size=self.batch_size)]

    def relabel(self, learner: BaseLearner, batch: Batch) -> Tensor:
        if not learner.scenario.has_unlabeled_old_classes(learner.step):
            return batch.labels.masked_fill(batch.labels == ANY_OLD, IGNORE)
        prediction, uncertainty, is_unannotated = _predict_pseudo_labels(learner, batch)
        self.thresholds = self.thresholds.to(uncertainty.device)
        labels, fraction = pseudo_labels.assign_pseudo_labels(
            batch.labels, is_unannotated, prediction, uncertainty, self.thresholds
        )
        if self.adaptive:
            batch.weights = batch.weights * fraction.view(-1, 1, 1)
        return labels

    def _update_histogram(self, learner: BaseLearner, counts: Tensor, batch: Batch) -> None:
        predictions = _predict_pseudo_labels(learner, batch)
        counts += pseudo_labels.compute_uncertainty_histogram(*predictions, len(counts))

    def _set_thresholds(self, counts: Tensor) -> None:
        all_reduce(counts)
        self.thresholds = pseudo_labels.compute_median_thresholds(counts)


def _get_returning_channels(learner: BaseLearner) -> list[int]:
    """Return the channels of the old classes that the current step annotates again."""
    return [channel for channel in learner.step_channels if channel < learner.num_old]


@torch.no_grad()
def _label_false_positives(
    labels: Tensor, batch: Batch, returning: list[int], num_old: int
) -> Tensor:
    """Replace ``ANY_OLD`` by the best other old class where a network predicts a returning one."""
    channels = get_index_tensor(returning, labels.device)
    for outputs in filter(None, (batch.teacher, batch.student)):
        logits = outputs.logits[:, :num_old].float()
        is_returning = is_in(logits.argmax(1), returning)
        alternative = logits.index_fill(1, channels, UNSEEN_LOGIT).argmax(1)
        targets = resize_labels(alternative.masked_fill(~is_returning, ANY_OLD), labels.shape[1:])
        labels = torch.where(labels == ANY_OLD, targets.to(labels.dtype), labels)
    return labels


def _correct_logits(logits: Tensor, labels: Tensor, returning: list[int]) -> Tensor:
    """Return the teacher's ``logits`` without their errors on the ``returning`` channels."""
    targets, predicted = resize_labels(labels, logits.shape[2:])[:, None], logits.argmax(1, True)
    is_wrong = (predicted != targets) & (targets != IGNORE)
    is_false_positive = is_wrong & is_in(predicted, returning)
    is_false_negative = is_wrong & is_in(targets, returning)
    indices = torch.arange(logits.shape[1], device=logits.device).view(1, -1, 1, 1)
    lowest, highest = logits.amin(1, True), logits.amax(1, True)
    logits = torch.where(is_false_positive & (indices == predicted), lowest - _MARGIN, logits)
    return torch.where(is_false_negative & (indices == targets), highest + _MARGIN, logits)


def _predict_pseudo_labels(learner: BaseLearner, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the teacher's class, its uncertainty and the unannotated mask, each (B, H, W)."""
    assert batch.teacher is not None
    logits = batch.teacher.logits
    # An old class that this step annotates again cannot occur in unannotated pixels.
    if returning := _get_returning_channels(learner):
        logits = logits.index_fill(1, get_index_tensor(returning, logits.device), UNSEEN_LOGIT)
    prediction, uncertainty = pseudo_labels.predict_with_uncertainty(
        logits,
        (batch.labels.shape[1], batch.labels.shape[2]),
        len(learner.scenario.get_seen_classes(learner.step)),
        learner.model.decode_head.align_corners,
    )
    return prediction, uncertainty, batch.labels == (0 if learner.has_background else ANY_OLD)
