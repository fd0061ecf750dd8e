"""The layer that fuses several branches' logits into one prediction."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...ops import score_fusion as fusion
from ...utils.errors import InputError


@MODELS.register_module()
class ScoreFusion(nn.Module):
    """Fuses the logits of several branches, as (N, C) vectors or (B, C, H, W) maps.

    Its weights start at zero, which is the paper's training-free form.

    Args:
        classes: For each branch, the output index of each of its logits, or -1 for none.
        widths: The number of feature channels of each branch.
        num_classes: The number of outputs; by default the largest index in ``classes`` plus 1.
        pooler: Combines the logits of a class that is in several branches: ``'max'``, ``'mean'``,
            or ``'margin'``, which requires each branch's first logit to mean none of its classes.
        router: Instead of fusing, select one branch, by ``'confidence'`` or by a ``'learned'`` layer.

    Attributes:
        cross: (all logits, all features) weights by which the branches correct each other.
        class_rows: (outputs, branches) index of each output among a branch's logits, or -1.
        removed: The logits of classes that ``mmcsseg edit`` removed before a later branch was added.
    """

    class_rows: Tensor
    removed: Tensor | None

    def __init__(
        self,
        classes: Sequence[Sequence[int]],
        widths: Sequence[int],
        num_classes: int | None = None,
        pooler: str = 'max',
        router: str | None = None,
    ) -> None:
        super().__init__()
        check_choices(pooler, router)
        self.classes, self.widths = [list(branch) for branch in classes], list(widths)
        self.num_classes = num_classes or max(map(max, self.classes)) + 1
        self.pooler, self.router = pooler, router
        self.cross = nn.Parameter(torch.zeros(sum(map(len, classes)), sum(widths)))
        if router == 'learned':
            self.route_weight = nn.Parameter(torch.zeros(len(classes), sum(widths)))
            self.route_bias = nn.Parameter(torch.zeros(len(classes)))
        rows = [
            [branch.index(output) if output in branch else -1 for branch in self.classes]
            for output in range(self.num_classes)
        ]
        self.register_buffer('class_rows', torch.tensor(rows))
        self.register_buffer('removed', None)

    @property
    def is_linear(self) -> bool:
        """Whether fusion commutes with upsampling."""
        return self.router is None and fusion.is_linear_pooling(self.classes, self.pooler)

    def get_within_branch_mask(self) -> Tensor:
        """Return the mask of ``cross``'s unused entries: a branch's logits with its own features."""
        blocks = (self.cross.new_ones(len(c), w) for c, w in zip(self.classes, self.widths))  # noqa: B905
        return torch.block_diag(*blocks).bool()

    def pool(self, logits: Tensor) -> Tensor:
        """Reduce corrected (..., all logits) to (..., num_classes)."""
        if self.removed is not None and self.pooler == 'margin':
            logits = fusion.merge_removed_logits(logits, self.classes, self.removed)
        return fusion.pool_logits(logits, self.classes, self.num_classes, self.pooler)

    def forward(
        self,
        scores: Sequence[Tensor],
        features: Sequence[Tensor],
        size: Sequence[int] | None = None,
        align_corners: bool = False,
    ) -> Tensor:
        """Fuse the branches' outputs.

        Args:
            scores: Each branch's logits, with channels on axis 1.
            features: Each branch's features, with channels on axis 1.
            size, align_corners: As for ``F.interpolate``, to upsample maps before pooling.

        Returns:
            Logits with ``num_classes`` channels on axis 1.
        """

        def upsample(x: Tensor) -> Tensor:
            if size is None:
                return x
            x = F.interpolate(x.movedim(-1, 1), size, mode='bilinear', align_corners=align_corners)
            return x.movedim(1, -1)

        z, f = concat_branch_outputs(scores, features, self.cross.dtype)
        if self.router is None:
            cross = self.cross.masked_fill(self.get_within_branch_mask(), 0)
            return self.pool(upsample(fusion.apply_cross_weights(z, f, cross))).movedim(-1, 1)
        z = upsample(z)
        if self.router == 'learned':
            route = upsample(F.linear(f, self.route_weight, self.route_bias))
        else:
            route = fusion.compute_confidences(z, self.classes)
        z = fusion.apply_routing(z, route, self.classes, has_other=self.pooler == 'margin')
        return fusion.pool_logits(z, self.classes, self.num_classes, 'max').movedim(-1, 1)


def concat_branch_outputs(
    logits: Sequence[Tensor], features: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Concatenate all branches' logits, and their normalized features, along a last channel axis."""
    z, f = ([x.movedim(1, -1).to(dtype) for x in group] for group in (logits, features))
    return torch.cat(z, -1), torch.cat([fusion.normalize_and_scale(x) for x in f], -1)


def check_choices(pooler: str, router: str | None) -> None:
    """Raise ``InputError`` for an unknown ``pooler`` or ``router``."""
    if pooler not in ('margin', 'max', 'mean'):
        raise InputError(f'pooler must be margin, max or mean, not {pooler!r}.')
    if router not in (None, 'confidence', 'learned'):
        raise InputError(f'router must be confidence, learned or None, not {router!r}.')
