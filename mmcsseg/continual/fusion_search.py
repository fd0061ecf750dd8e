"""Fitting score fusion on cached features, for all values of α and β at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import ScoreFusion
from ..ops import score_fusion as fusion
from ..utils.validation import NonNegativeFloat, NonNegativeInt, PositiveInt
from .feature_cache import FeatureCache

OperatingPoint: TypeAlias = Literal['all', 'balanced', 'mean']
_OPERATING_POINTS = get_args(OperatingPoint)


def fusion_loss(
    layer: ScoreFusion, cross: Tensor, batch: FeatureCache, alpha: Tensor, beta: Tensor,
    scope: str = 'cross', balance: float = 0.0,
) -> Tensor:  # fmt: skip
    """Return (1 − α) times the classification loss plus α times the routing loss, per candidate.

    Args:
        layer: The fusion layer, which gives the classes and widths of the branches.
        cross: (candidates, branch outputs, features) cross weights.
        batch: The sampled rows.
        alpha, beta: (candidates,) values of α and β.
        scope, balance: See :class:`FusionSearch`.
    """
    factor = torch.where(batch.branch == 0, beta[:, None], 1)[..., None]
    base_size = (len(layer.classes[0]), layer.widths[0])
    outputs = fusion.apply_cross_weights(
        batch.logits, batch.features, cross, base_size, factor, scope
    )
    logits = layer.pool(outputs)
    errors = logits.logsumexp(-1) - logits.masked_fill(~batch.allowed, -torch.inf).logsumexp(-1)
    group = batch.allowed.byte().argmax(1) * (batch.allowed.sum(1) == 1)
    weights = group.bincount()[group].to(errors.dtype) ** -balance

    has_other = layer.pooler == 'margin'
    outputs = fusion.compute_margins(outputs, layer.classes) if has_other else outputs
    maxima = fusion.compute_branch_maxima(outputs, layer.classes, has_other)
    routing = fusion.routing_loss(maxima, batch.branch)
    return torch.lerp(errors @ weights / weights.sum(), routing, alpha)


@dataclass(frozen=True)
class FusionSearch:
    """SGD with momentum on batches of cached features.

    Attributes:
        iterations, batch_size, lr: The options of SGD.
        scope: Where β scales the later branches' features: in the base branch's outputs only
            (``'cross'``, as in the paper), or in ``'all'`` outputs (as in its code).
        balance: γ. A row's weight is the size of its class in the batch to the power −γ.
    """

    iterations: NonNegativeInt = 150
    batch_size: PositiveInt = 512
    lr: NonNegativeFloat = 0.03
    scope: Literal['cross', 'all'] = 'cross'
    balance: NonNegativeFloat = 0.0

    def fit(
        self,
        layer: ScoreFusion,
        cache: FeatureCache,
        grid: tuple[Sequence[float], Sequence[float]],
        held_out: float,
        groups: Sequence[Sequence[int]],
        point: str,
    ) -> dict[str, Any]:
        """Fit a candidate for each (α, β) of ``grid``, and load the best one into ``layer``.

        Args:
            layer: The fusion layer, which is changed in place.
            cache: The rows to train and select on.
            grid: The values of α, and those of β.
            held_out: The fraction of images to select on. With 0, only the first candidate is fitted.
            groups: The channels of the base, new and overlapping classes.
            point: The operating point to load.

        Returns:
            The α, β and metrics of each operating point; empty if no image is held out.
        """
        is_trained, initial = ~layer.get_within_branch_mask(), layer.cross.detach()
        alphas, betas = grid
        if (cache.step == cache.step.max()).all():
            is_trained[: -len(layer.classes[-1])] = False
            # With rows of only one step, the routing loss would only raise that step's logits.
            alphas, betas = (0,), (1,)
        else:
            initial = torch.zeros_like(initial)
        pairs = list(product(alphas, sorted(betas, reverse=True)))
        training, validation = cache.split(held_out)
        if not held_out:
            pairs = pairs[:1]
        elif not len(validation.branch):  # Too few images to tell whether training helps.
            return {}
        alpha, beta = initial.new_tensor(pairs).T
        cross = initial.repeat(len(pairs), 1, 1)

        def compute_loss(batch: FeatureCache) -> Tensor:
            return fusion_loss(layer, cross, batch, alpha, beta, self.scope, self.balance)

        self._run_sgd([cross], training, compute_loss, is_trained)
        if not held_out:
            layer.cross.copy_(cross[0])
            return {}

        candidates = [(None, None, initial), *((*p, c) for p, c in zip(pairs, cross, strict=True))]
        table: list[dict[str, Any]] = [
            {'alpha': a, 'beta': b, **_compute_metrics(layer, weights, validation, groups)}
            for a, b, weights in candidates
        ]
        best = {name: max(table, key=lambda entry: entry[name]) for name in _OPERATING_POINTS}
        layer.cross.copy_(candidates[table.index(best[point])][2])
        return {**best, 'training-free': table[0]}

    def fit_router(self, layer: ScoreFusion, cache: FeatureCache) -> None:
        """Train the router on the annotated rows to predict their branch."""
        weight, bias = (p.detach() for p in (layer.route_weight, layer.route_bias))

        def compute_loss(batch: FeatureCache) -> Tensor:
            return fusion.routing_loss(F.linear(batch.features, weight, bias), batch.branch)

        if (cache.branch >= 0).any():
            self._run_sgd([weight, bias], cache[cache.branch >= 0], compute_loss)

    def _run_sgd(
        self,
        weights: list[Tensor],
        cache: FeatureCache,
        loss: Callable[[FeatureCache], Tensor],
        is_trained: Tensor | bool = True,
    ) -> None:
        optimizer = torch.optim.SGD([w.requires_grad_() for w in weights], self.lr, momentum=0.9)
        generator = torch.Generator().manual_seed(0)
        count = self.iterations * self.batch_size
        indices = cache.weight.cpu().multinomial(count, replacement=True, generator=generator)
        for rows in indices.to(cache.weight.device).split(self.batch_size):
            with torch.enable_grad():
                gradients = torch.autograd.grad(loss(cache[rows]).sum(), weights)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient * is_trained
            optimizer.step()
        for weight in weights:
            weight.requires_grad_(False)


def _compute_metrics(
    layer: ScoreFusion, cross: Tensor, batch: FeatureCache, groups: Sequence[Sequence[int]]
) -> dict[str, float]:
    """Return mIoU on partial labels. An ambiguous row is an error only for a class it cannot have."""
    logits = layer.pool(fusion.apply_cross_weights(batch.logits, batch.features, cross))
    predicted = F.one_hot(logits.argmax(1), layer.num_classes).bool()
    target = batch.allowed & (batch.allowed.sum(1, keepdim=True) == 1)
    intersection = batch.weight @ (predicted & target).float()
    union = batch.weight @ (target | (predicted & ~batch.allowed)).float()
    iou = torch.where(target.any(0), 100 * intersection / union, torch.nan)
    overall = float(iou.nanmean().nan_to_num())
    mean = float(torch.stack([iou[group].nanmean() for group in groups]).nanmean().nan_to_num())
    return {'all': overall, 'mean': mean, 'balanced': (overall + mean) / 2}
