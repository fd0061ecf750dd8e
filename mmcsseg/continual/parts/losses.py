"""Parts that train the network against the labels."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
from mmseg.registry import MODELS
from pydantic import Field
from torch import Tensor

from ...models.utils.classifiers import get_linear_classifier
from ...ops import pixel_loss, sigmoid_loss
from ...utils.errors import InputError
from ...utils.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat
from ..context import BaseLearner
from ..part import Batch, GradientStage, Part, Stage


@MODELS.register_module()
class PixelLoss(Part):
    """Cross-entropy plus, after step 0, distillation of the teacher's probabilities.

    The two losses are one part because they share the upsampling and the softmax.

    Args:
        distill_weight: λ, which as published is divided by the number of old classes. ``'auto'``
            is twice that number, and so equally strong for any model. With 0, no teacher runs.
        unbiased: Whether to use MiB's unbiased distillation if the scenario has a background.
        spare_new: Whether to skip distillation on pixels of new classes. Otherwise, if λ exceeds the
            number of old classes, no new class is predicted where the teacher predicts an old one.
    """

    provides = ('fit', 'gradients', 'softmax')
    step_0 = 'cross-entropy'

    def __init__(
        self,
        distill_weight: NonNegativeFloat | Literal['auto'] = 0.0,
        unbiased: bool = True,
        spare_new: bool = False,
    ) -> None:
        super().__init__()
        self.distill_weight = distill_weight
        self.unbiased = unbiased
        self.spare_new = spare_new
        self.needs_teacher = distill_weight != 0

    def stages(self, learner: BaseLearner) -> list[Stage]:
        return [GradientStage()]

    def losses(self, learner: BaseLearner, batch: Batch) -> dict[str, Tensor]:
        assert batch.cross_entropy is not None
        weight = 2 * learner.num_old if self.distill_weight == 'auto' else self.distill_weight
        targets = replace(
            batch.cross_entropy.take_targets(learner.model.decode_head.loss_decode, batch.weights),
            teacher=batch.teacher.logits if batch.teacher and self.needs_teacher else None,
            distill_weight=float(weight),
            unbiased=self.unbiased and learner.has_background,
            spare_new=self.spare_new,
        )
        return {'loss_pixel': pixel_loss(batch.student.logits, targets)}


@MODELS.register_module()
class SigmoidLoss(Part):
    """Binary cross-entropy for each class of the step, as in DKD and STAR; none for other classes.

    The background's logit is fixed at 0, so it is predicted where no class exceeds probability 0.5.

    Args:
        positive_weight: The loss weight of a class's positive pixels.
        first_step: The first step that uses sigmoids: 0 as published, or 1 to share step 0 with softmax
            methods. The background's logit is then subtracted from all, which changes no prediction.
        prior: The initial probability of a new class.
    """

    provides = ('fit', 'gradients', 'labels', 'sigmoid')

    def __init__(
        self,
        positive_weight: PositiveFloat = 4.0,
        first_step: NonNegativeInt = 0,
        prior: Annotated[float, Field(gt=0, lt=1)] = 0.01,
    ) -> None:
        super().__init__()
        self.positive_weight, self.first_step, self.prior = positive_weight, first_step, prior
        self.step_0 = 'cross-entropy' if first_step else Part.step_0

    def attach(self, learner: BaseLearner) -> None:
        get_linear_classifier(learner.model, 'SigmoidLoss')
        if self.first_step and not learner.has_background:
            raise InputError(
                "Without a background, a softmax's logits cannot become sigmoids': set "
                'method.loss.first_step=0, and train step 0 with this method.'
            )

    @torch.no_grad()
    def before_boundary(self, learner: BaseLearner) -> None:
        if learner.has_background and learner.step + 1 >= self.first_step:
            for rows in get_linear_classifier(learner.model).parameters():
                rows -= rows[0].clone()

    @torch.no_grad()
    def before_step(self, learner: BaseLearner) -> None:
        if learner.step < self.first_step:
            return
        first_new = max(learner.num_old, int(learner.has_background))
        prior_logit = torch.logit(torch.tensor(self.prior))
        get_linear_classifier(learner.model).bias[first_new:] = prior_logit

    def stages(self, learner: BaseLearner) -> list[Stage]:
        return [GradientStage()]

    def losses(self, learner: BaseLearner, batch: Batch) -> dict[str, Tensor]:
        head, logits = learner.model.decode_head, batch.student.logits
        if learner.step < self.first_step:
            assert batch.cross_entropy is not None
            targets = batch.cross_entropy.take_targets(head.loss_decode)
            return {'loss_pixel': pixel_loss(logits, targets)}
        channels, weight = learner.step_channels, self.positive_weight
        loss = sigmoid_loss(logits, batch.labels, channels, weight, head.align_corners)
        return {'loss_pixel': loss * batch.weights}
