"""MiB's initialization of the classifier rows of new classes."""

import math

import torch
from mmseg.registry import MODELS

from ...models.utils.classifiers import get_trained_classifiers
from ...utils.validation import PositiveFloat
from ..context import BaseLearner
from ..part import Part


@MODELS.register_module()
class BackgroundInit(Part):
    """Initialize new classifier rows so that they split the background's probability, as in MiB.

    Without a background, each new row is the mean of the old rows, which favors no old class and
    changes no prediction. A head without classifier rows initializes its new classes itself.

    Args:
        odds: The ratio of each new class's probability to the background's. MiB uses 1, which after
            a small step causes false positives on kinds of background that the step lacked.
        weights_only: Whether to leave the biases unchanged, as RCIL's released code does.
    """

    requires = ('softmax',)
    step_0 = None

    def __init__(self, odds: PositiveFloat = 1.0, weights_only: bool = False) -> None:
        super().__init__()
        self.odds = odds
        self.weights_only = weights_only

    @torch.no_grad()
    def before_step(self, learner: BaseLearner) -> None:
        num_old, num_new = learner.num_old, len(learner.scenario.get_new_classes(learner.step))
        if not num_old or not num_new:
            return
        has_background = learner.has_background
        source = slice(0, 1 if has_background else num_old)
        for classifier in get_trained_classifiers(learner.model):
            classifier.weight[num_old:] = classifier.weight[source].mean(0)
            if not self.weights_only:
                reduced_bias = classifier.bias[source].mean() - math.log(1 + num_new * self.odds)
                classifier.bias[num_old:] = reduced_bias + math.log(
                    self.odds if has_background else 1
                )
                if has_background:
                    classifier.bias[0] = reduced_bias
