"""Score fusion's parts: a branch for each step, and the fit of the weights between branches."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from mmengine.dist import all_gather_object, broadcast
from mmseg.registry import MODELS
from torch import Tensor

from ...models import FusedEncoderDecoder, PixelCrossEntropy
from ...models.layers.score_fusion import concat_branch_outputs
from ...ops import IGNORE, UNSEEN_LOGIT, pixel_loss
from ...ops.score_fusion import OTHER
from ...utils.errors import InputError
from ...utils.validation import Fraction, NonEmpty, PositiveInt, validate_options
from ..class_names import is_removed_class
from ..context import BaseLearner
from ..feature_cache import FeatureCache, resize_labels
from ..fusion_search import FusionSearch, OperatingPoint
from ..part import Batch, GradientStage, Part, PassStage, Stage

_DEFAULT_GRID = (0, 0.2, 0.4, 0.6, 0.8, 1)


@MODELS.register_module()
class FusionBranch(Part):
    """Stage I of score fusion: freeze the model, and train a new branch on the step's classes.

    Args:
        weights: A checkpoint of another run with the same base model, from which to load the branches
            instead of training them. Branches do not depend on the options of stage II.
    """

    provides = ('fit', 'branches', 'labels')
    step_0 = 'cross-entropy'

    def __init__(self, weights: str | None = None) -> None:
        super().__init__()
        self.weights = weights
        self._label_to_channel = torch.empty(0)

    def attach(self, learner: BaseLearner) -> None:
        if not isinstance(learner.model, FusedEncoderDecoder):
            raise InputError("Score fusion needs model = dict(type='FusedEncoderDecoder').")
        if learner.model.router == 'learned' and 'memory' not in learner.capabilities:
            raise InputError(
                'A learned router needs images of every step: inherit '
                "'mmcsseg::_base_/methods/score_fusion_memory.py', which stores some."
            )
        scenario, later_steps = learner.scenario, range(1, len(learner.scenario.steps))
        if not (
            learner.has_background or all(map(scenario.has_unlabeled_old_classes, later_steps))
        ):
            raise InputError(
                'A step annotates every old class and there is no background, so its branch would '
                'claim every pixel: use a method that trains the network, such as RCIL.'
            )

    @torch.no_grad()
    def before_step(self, learner: BaseLearner) -> None:
        if learner.step == 0:
            learner.model.resize_to_state_dict({})
            return
        model, num_old, new = learner.model, learner.num_old, learner.step_channels
        seen = learner.scenario.get_seen_classes(learner.step)
        model.decode_head.conv_seg.weight[num_old:] = 0
        model.decode_head.conv_seg.bias[num_old:] = UNSEEN_LOGIT
        other_channel = 0 if learner.has_background else OTHER
        old = range(other_channel + 1, num_old)
        removed = [index for index, name in enumerate(seen) if is_removed_class(name)]
        model.add_branch(
            [other_channel, *old], [other_channel, *new], learner.step, len(seen), removed
        )
        table = torch.zeros(256, dtype=torch.uint8)
        table[[*new, IGNORE]] = torch.tensor([*range(1, len(new) + 1), IGNORE]).byte()
        self._label_to_channel = table.to(model.fusion.cross.device)
        if self.weights:
            self._load_branch(model, learner.context.load_weights(self.weights))

    def get_network(self, learner: BaseLearner) -> Callable[[Tensor], tuple] | None:
        return partial(self._forward_branches, learner.model) if learner.step > 0 else None

    def stages(self, learner: BaseLearner) -> list[Stage]:
        return [] if self.weights and learner.step else [GradientStage()]

    def losses(self, learner: BaseLearner, batch: Batch) -> dict[str, Tensor]:
        labels = self._label_to_channel[batch.labels.int()] if learner.step else batch.labels
        logits, head = batch.student.logits, learner.model.decode_head
        cross_entropy = PixelCrossEntropy(logits, labels, 0, head.align_corners)
        return {'loss_pixel': pixel_loss(logits, cross_entropy.take_targets(head.loss_decode))}

    @staticmethod
    def _forward_branches(
        model: Any, images: Tensor
    ) -> tuple[None, Tensor, dict[str, list[Tensor]]]:
        if model.training:
            return None, model.forward_newest_branch(images), {}
        logits, features = model.forward_all_branches(images)
        return None, logits[-1], {'logits': logits, 'features': features}

    def _load_branch(self, model: Any, state: dict[str, Tensor]) -> None:
        prefix = f'branches.{len(model.branches) - 1}.'
        branch_state = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        expected_shapes = {k: v.shape for k, v in model.branches[-1].state_dict().items()}
        is_same_base = all(
            key in state and torch.equal(state[key].to(value), value)
            for key, value in model.backbone.state_dict(prefix='backbone.').items()
        )
        if not is_same_base or {k: v.shape for k, v in branch_state.items()} != expected_shapes:
            raise InputError(f'{self.weights} has another base, or branches with another cut.')
        model.branches[-1].load_state_dict(branch_state)


@MODELS.register_module()
class FusionFit(Part):
    """Stage II of score fusion: fit the cross weights or the learned router on cached features.

    With an :class:`ImageMemory`, all cross weights are fitted anew. Without one, only the new branch
    is corrected, so the logits of the old classes do not change.

    Args:
        alphas: The values of α, the weight of the routing loss, to search.
        betas: The values of β, which damps later branches on base-class samples, to search. The
            training-free fusion is always a candidate too.
        point: The criterion that selects a candidate on the held-out images: mIoU over ``'all'``
            classes, the ``'mean'`` of the base, new and overlapping groups, or ``'balanced'``, their mean.
        held_out: The fraction of each step's images that is held out for the selection.
        unannotated: The classes that an unannotated position may have: ``'any'`` class of another
            step, one of an ``'earlier'`` step, or only ``'background'``.
        confidence: The probability from which such a position gets the training-free prediction.
        images: The maximum number of the step's images to cache.
        cells: The maximum number of feature vectors to cache per image.
        **search: ``iterations``, ``batch_size``, ``lr``, ``scope`` and ``balance`` of
            :class:`FusionSearch`.
    """

    provides = ('replay',)
    requires = ('branches',)
    step_0 = None

    def __init__(
        self,
        alphas: NonEmpty[Fraction] = _DEFAULT_GRID,
        betas: NonEmpty[Fraction] = _DEFAULT_GRID,
        point: OperatingPoint = 'balanced',
        held_out: Fraction = 0.2,
        unannotated: Literal['any', 'earlier', 'background'] = 'earlier',
        confidence: Fraction = 0.7,
        images: PositiveInt = 1000,
        cells: PositiveInt = 256,
        **search: Any,
    ) -> None:
        super().__init__()
        self.alphas, self.betas, self.point, self.held_out = alphas, betas, point, held_out
        self.unannotated, self.confidence = unannotated, confidence
        self.images, self.cells = images, cells
        self.search = FusionSearch(**validate_options(FusionSearch, search, 'FusionFit'))
        self._operating_points: dict[str, Any] = {}

    def attach(self, learner: BaseLearner) -> None:
        if getattr(learner.model, 'router', None) == 'confidence':
            raise InputError('Routing by confidence has nothing to fit: set method.fit=None.')

    def stages(self, learner: BaseLearner) -> list[Stage]:
        if learner.step == 0:
            return []
        stored = learner.get_stored_images()
        steps = [learner.step] * learner.context.num_images + [image.step for image in stored]
        cached: list[tuple] = []
        observe, finish = (
            partial(self._cache_features, steps, cached),
            partial(self._fit, learner, cached),
        )
        return [PassStage(observe, finish, limit=self.images, stored=stored)]

    def facts(self, learner: BaseLearner) -> dict[str, Any]:
        return {'operating_points': self._operating_points} if self._operating_points else {}

    def _cache_features(self, steps: list[int], cached: list[tuple], batch: Batch) -> None:
        taps, index = batch.student.taps, batch.indices[0]
        logits, features = concat_branch_outputs(taps['logits'], taps['features'], torch.float32)
        labels = resize_labels(batch.labels, logits.shape[1:3]).flatten()
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(index))
        order = order.to(labels.device)
        kept = order[labels[order] != IGNORE][: self.cells]
        columns = (x[kept].cpu() for x in (logits.flatten(0, 2), features.flatten(0, 2), labels))
        cached.append((index, steps[index], *columns))

    def _fit(self, learner: BaseLearner, cached: list[tuple]) -> None:
        model, layer = learner.model, learner.model.fusion
        images = sorted(image for shard in all_gather_object(cached) for image in shard)
        cache = FeatureCache.from_images(images, learner, self.unannotated, self.confidence)
        if not len(cache.branch):
            return
        if model.router == 'learned':
            self.search.fit_router(layer, cache)
        else:
            groups = learner.scenario.get_class_groups(learner.step)
            seen = learner.scenario.get_seen_classes(learner.step)
            channels = [[seen.index(name) for name in names] for names in groups.values()]
            grid = (self.alphas, self.betas)
            self._operating_points = self.search.fit(
                layer, cache, grid, self.held_out, channels, self.point
            )
        for parameter in layer.parameters():
            broadcast(parameter.data)
