"""Steps without gradients: ridge regression on frozen features, after SegACIL, with class weights."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import all_gather_object, all_reduce, is_main_process
from mmseg.registry import MODELS
from torch import Tensor

from ...models.utils.classifiers import get_linear_classifier
from ...models.utils.feature_extractor import HEAD_FEATURES
from ...ops import ANY_OLD
from ...utils.errors import InputError
from ...utils.validation import Fraction, NonNegativeFloat, PositiveFloat
from ..class_names import is_removed_class, replace_names
from ..context import BaseLearner
from ..part import Batch, Part, PassStage, Stage

_MAX_RARITY = 1e4
_GRAM_BLOCK_SIZE = 256


@MODELS.register_module()
class ClosedForm(Part):
    """Fit the classifier by weighted least squares to the feature vectors of all steps.

    The Gram matrix G = Σ w h hᵀ and the moment matrix Q = Σ h yᵀ replace all old data. Nothing else
    in the model changes. Background and unannotated positions get the previous fit's prediction.

    Args:
        ridge: The L2 penalty, as a multiple of the mean squared feature value.
        balance: The exponent of a class's weight, (pixels of step 0's largest class / its pixels).
        confidence: The output, on a scale of about 0 to 1, above which an unannotated position gets
            an old class. Other such positions are excluded.
        recognise_images: Whether to store a hash of each image. A repeated image is then corrected
            where it contains a new class, and not counted again with contradicting labels.
    """

    taps = (HEAD_FEATURES,)
    provides = ('fit', 'labels')
    remembered = ('gram', 'moments', 'columns', 'class_weights', 'reference_pixels', 'counted')

    def __init__(
        self,
        ridge: PositiveFloat = 1000.0,
        balance: NonNegativeFloat = 0.3,
        confidence: Fraction = 0.5,
        recognise_images: bool = True,
    ) -> None:
        super().__init__()
        self.ridge, self.balance, self.recognise_images = ridge, balance, recognise_images
        self.confidence = confidence
        self.gram = self.moments = torch.empty(0)
        self.columns: list[str] = []
        self.class_weights: dict[str, float] = {}
        self.reference_pixels = 0
        # For each image's hash, the hash of each class's mask in it.
        self.counted: dict[str, dict[str, str]] = {}
        self._earlier_digests: set[str] = set()

    def attach(self, learner: BaseLearner) -> None:
        get_linear_classifier(learner.model, 'ClosedForm')

    def before_step(self, learner: BaseLearner) -> None:
        if learner.step > 0 and not self.columns:
            raise InputError(
                'The checkpoint has no closed-form sums of its old classes: set start_step=0 to '
                'fit every step on its frozen features, or use a gradient method.'
            )
        classifier = get_linear_classifier(learner.model)
        size, seen = classifier.in_channels + 1, learner.scenario.get_seen_classes(learner.step)
        moments = classifier.weight.new_zeros((size, len(seen)), dtype=torch.float64)
        if self.columns:
            moments[:, [seen.index(name) for name in self.columns]] = self.moments.to(moments)
        self.gram = self.gram.to(moments) if self.columns else moments.new_zeros((size, size))
        self.moments, self.columns = moments, list(seen)
        if not is_main_process():  # all_reduce must count the old matrices once.
            self.gram.zero_()
            self.moments.zero_()

        self._earlier_digests = set(self.counted)
        pixels = learner.context.class_pixels
        self.reference_pixels = self.reference_pixels or max(pixels.values())
        for name in learner.scenario.get_new_classes(learner.step):
            is_background = name == learner.scenario.background
            rarity = 1 if is_background else self.reference_pixels / max(1, pixels[name])
            self.class_weights[name] = min(max(1.0, rarity), _MAX_RARITY) ** self.balance

    def stages(self, learner: BaseLearner) -> list[Stage]:
        return [PassStage(partial(self._observe, learner), partial(self._solve, learner))]

    @classmethod
    def rename_classes(cls, state: Any, new_names: Mapping[str, str]) -> Any:
        counted = {key: replace_names(masks, new_names) for key, masks in state['counted'].items()}
        return {**super().rename_classes(state, new_names), 'counted': counted}

    def _observe(self, learner: BaseLearner, batch: Batch) -> None:
        features = batch.student.taps[HEAD_FEATURES][0].float()
        targets = self._compute_class_fractions(learner, batch, features)
        is_used = targets.any(1)
        targets = targets[is_used] * targets.new_tensor(
            [self.class_weights[name] for name in self.columns]
        )
        vectors = F.pad(features[0].flatten(1).T[is_used], (0, 1), value=1)
        self.moments += vectors.T @ targets
        weighted = vectors * targets.sum(1, keepdim=True)
        # G is symmetric, so only the blocks on and above its diagonal are summed.
        for start in range(0, vectors.shape[1], _GRAM_BLOCK_SIZE):
            rows = slice(start, start + _GRAM_BLOCK_SIZE)
            self.gram[rows, start:] += weighted[:, rows].T @ vectors[:, start:]

    def _compute_class_fractions(
        self, learner: BaseLearner, batch: Batch, features: Tensor
    ) -> Tensor:
        """Return (h * w, classes): the fraction of each position to add to or subtract from a class."""
        labels, annotated = batch.labels[0], learner.scenario.steps[learner.step].classes
        has_background = learner.has_background
        fractions = features.new_zeros((features[0, 0].numel(), len(self.columns)))

        def pool_mask(mask: Tensor) -> Tensor:
            return F.adaptive_avg_pool2d(mask[None].float(), features.shape[2:]).flatten()  # type: ignore[arg-type]

        area = self._get_hashed_area(batch)
        key = _compute_digest(batch.images[area]) if self.recognise_images else None
        is_repeated = key in self.counted
        mask_digests = {} if key is None else self.counted.setdefault(key, {})
        present = set(labels.unique().tolist())
        for name in annotated:
            column = self.columns.index(name)
            digest = _compute_digest(labels[area] == column) if column in present else None
            if mask_digests.get(name, digest) != digest and key in self._earlier_digests:
                raise InputError(
                    f'it was learned with another mask for {name}, and a label cannot be taken back: '
                    'leave the image out, or learn again from the checkpoint before that step.'
                )
            if digest is not None and mask_digests.get(name) != digest:
                fractions[:, column] = pool_mask(labels == column)
                if is_repeated and has_background and name not in mask_digests:
                    fractions[:, 0] -= fractions[:, column]
                mask_digests[name] = digest
        if is_repeated:
            return fractions

        unannotated = pool_mask(labels == (0 if has_background else ANY_OLD))
        if not learner.num_old:
            if has_background:
                fractions[:, 0] += unannotated
            return fractions
        logits = get_linear_classifier(learner.model)(features)[0, : learner.num_old]
        max_logit, prediction = logits.flatten(1).max(0)
        # A class that this step annotates cannot occur in the unannotated area.
        is_excluded = prediction.new_tensor([name in annotated for name in self.columns]).bool()[
            prediction
        ]
        prediction = prediction.masked_fill(is_excluded, 0)
        is_kept = ((max_logit > self.confidence) & ~is_excluded) | (
            (prediction == 0) & has_background
        )
        return fractions.scatter_add_(1, prediction[:, None], (unannotated * is_kept)[:, None])

    def _get_hashed_area(self, batch: Batch) -> tuple:
        """Return the index of the area to hash. Checkpoints of version 0.1.0 exclude the padding."""
        if batch.padding is not None:
            inside = ~batch.padding[0]
            area = (..., slice(int(inside[:, 0].sum())), slice(int(inside[0].sum())))
            if _compute_digest(batch.images[area]) in self.counted:
                return area
        return (...,)

    def _solve(self, learner: BaseLearner) -> None:
        all_reduce(self.gram)
        all_reduce(self.moments)
        for counted in all_gather_object(self.counted):
            for key, masks in counted.items():
                self.counted[key] = {**self.counted.get(key, {}), **masks}
        system = self.gram.triu() + self.gram.triu(1).T
        energy = system.diagonal()[:-1].mean() / system[-1, -1]
        system.diagonal()[:-1] += self.ridge * energy
        # The examples of a removed class must not outweigh a new class with the same features.
        removed = [index for index, name in enumerate(self.columns) if is_removed_class(name)]
        for index in removed if learner.has_background else ():
            self.moments[:, 0] += self.moments[:, index] / self.class_weights[self.columns[index]]
            self.moments[:, index] = 0
        solution = torch.linalg.solve(system, self.moments)
        solution[:, removed] /= 2
        classifier = get_linear_classifier(learner.model)
        classifier.weight.copy_(solution[:-1].T.view_as(classifier.weight))
        classifier.bias.copy_(solution[-1])


def _compute_digest(x: Tensor) -> str:
    return hashlib.blake2b(x.cpu().numpy().tobytes(), digest_size=8).hexdigest()
