"""Score fusion (Wu et al., CVPR 2022, https://arxiv.org/abs/2204.03634).

The last axis holds the concatenated logits (R) or features (F) of all branches. Leading axes, of
samples, pixels or candidate weights, are preserved.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from .labels import UNSEEN_LOGIT

SCALE = 4.0
OTHER = -1
"""In a branch's list of classes, a logit that belongs to no class."""

Classes = Sequence[Sequence[int]]


def normalize_and_scale(x: Tensor, dim: int = -1) -> Tensor:
    """Scale features, or a cosine classifier's rows, to the paper's L2 norm of 4 along ``dim``."""
    return SCALE * F.normalize(x, dim=dim)


def apply_cross_weights(
    logits: Tensor,
    features: Tensor,
    cross: Tensor,
    base_size: tuple[int, int] = (0, 0),
    beta: Tensor | None = None,
    scope: str = 'cross',
) -> Tensor:
    """Correct each branch's logits with the other branches' features.

    Args:
        logits: (..., R).
        features: (..., F).
        cross: (R, F) or (candidates, R, F), with zeros between a branch's logits and its features.
        base_size: The base model's number of logits and of features.
        beta: (..., 1) factor on the features of later branches.
        scope: Where ``beta`` applies: ``'cross'``, to the base model's logits only, as in the paper,
            or ``'all'``, to all logits, as in its code.

    Returns:
        (..., R) logits.
    """
    if beta is None:
        return logits + features @ cross.mT
    rows, width = base_size
    is_base = torch.arange(logits.shape[-1], device=logits.device) < rows
    if scope == 'cross':
        return torch.addcmul(logits, features @ cross.mT, torch.where(is_base, beta, 1))
    from_base, from_later = (
        features[..., part] @ cross[..., part].mT for part in (slice(width), slice(width, None))
    )
    return logits * torch.where(is_base, 1, beta) + from_base + beta * from_later


def compute_margins(logits: Tensor, classes: Classes) -> Tensor:
    """Subtract from each logit the first of its branch, which means none of the branch's classes."""
    starts = accumulate(map(len, classes), initial=0)
    first_rows = [start for start, branch in zip(starts, classes, strict=False) for _ in branch]
    return logits - _gather_columns(logits, first_rows)


def merge_removed_logits(logits: Tensor, classes: Classes, removed: Tensor) -> Tensor:
    """Subtract each removed class's positive margin from the classes that it competed with.

    Those classes still lose where they did, but now to the background, which later ones can beat.

    Args:
        logits: (..., R).
        classes: See :func:`pool_logits`.
        removed: (N, 2): the index of a removed class's logit, and the number of logits at its removal.
    """
    rows, limits = removed.unbind(1)
    margins = compute_margins(logits, classes).index_select(-1, rows).relu()
    is_class = rows.new_tensor([index > 0 for branch in classes for index in range(len(branch))])
    is_affected = is_class * (torch.arange(len(is_class), device=rows.device) < limits[:, None])
    return logits - (margins[..., None] * is_affected).amax(-2)


def pool_logits(logits: Tensor, classes: Classes, num_classes: int, pooler: str) -> Tensor:
    """Reduce the logits of all branches to one per class.

    Args:
        logits: (..., R).
        classes: For each branch, the class of each of its logits, or ``OTHER``.
        num_classes: The number of outputs. A class in no branch gets ``UNSEEN_LOGIT``.
        pooler: ``'max'``, ``'mean'``, or ``'margin'``: the maximum of :func:`compute_margins`.

    Returns:
        (..., num_classes) logits.
    """
    rows = _group_rows_by_class(classes, pooler)
    logits = compute_margins(logits, classes) if pooler == 'margin' else logits
    parts = [logits, torch.full_like(logits[..., :1], UNSEEN_LOGIT)]
    unseen = logits.shape[-1]
    for class_rows in rows.values():
        if len(class_rows) > 1:
            duplicates = _gather_columns(logits, class_rows)
            reduce = torch.mean if pooler == 'mean' else torch.amax
            parts.append(reduce(duplicates, -1, True))
            class_rows[:] = [unseen + len(parts) - 2]
    columns = [rows.get(index, [unseen])[0] for index in range(num_classes)]
    return _gather_columns(torch.cat(parts, -1), columns)


def is_linear_pooling(classes: Classes, pooler: str) -> bool:
    """Return whether pooling commutes with upsampling."""
    rows = _group_rows_by_class(classes, pooler)
    return pooler == 'mean' or all(len(class_rows) == 1 for class_rows in rows.values())


def compute_branch_maxima(logits: Tensor, classes: Classes, skip_first: bool = False) -> Tensor:
    """Return each branch's largest logit, as (..., branches), optionally without its first."""
    parts = logits.split([len(branch) for branch in classes], -1)
    start = 1 if skip_first else 0
    return torch.stack([part[..., start:].amax(-1) for part in parts], -1)


def compute_confidences(logits: Tensor, classes: Classes) -> Tensor:
    """Return each branch's largest probability, as (..., branches)."""
    parts = logits.split([len(branch) for branch in classes], -1)
    if classes[0][0] == OTHER:  # A placeholder for the background that the base model lacks.
        parts = (parts[0][..., 1:], *parts[1:])
    return torch.stack([part.softmax(-1).amax(-1) for part in parts], -1)


def apply_routing(logits: Tensor, route: Tensor, classes: Classes, has_other: bool) -> Tensor:
    """Suppress the logits of all branches but the one with the largest ``route`` value.

    Args:
        logits: (..., R).
        route: (..., branches). Ties select the earliest branch.
        classes: See :func:`pool_logits`.
        has_other: Each branch's first logit means none of its classes. A branch that predicts it
            is selected only if all do.

    Returns:
        (..., R) logits, or margins if ``has_other``.
    """
    if has_other:
        logits = compute_margins(logits, classes)
        is_eligible = compute_branch_maxima(logits, classes, True) > 0
        if classes[0][0] == OTHER:  # Without a background, the base model always predicts a class.
            is_eligible = is_eligible | (torch.arange(len(classes), device=logits.device) == 0)
        route = route.masked_fill(~is_eligible, -torch.inf)
    indices = [index for index, branch in enumerate(classes) for _ in branch]
    is_unselected = route.argmax(-1, keepdim=True) != torch.tensor(indices, device=logits.device)
    return logits.masked_fill(is_unselected, UNSEEN_LOGIT / 4)


def routing_loss(route: Tensor, branch: Tensor) -> Tensor:
    """Compute the router's cross-entropy, with equal total weight for each branch.

    Args:
        route: (..., N, branches) logits.
        branch: (N,) target branch of each sample, or -1 to ignore it.

    Returns:
        (...) losses. A branch without samples adds 0.
    """
    count = route.shape[-1]
    members = (branch[:, None] == torch.arange(count, device=route.device)).to(route.dtype)
    return -(route.log_softmax(-1) * (members / members.sum(0).clamp_min(1))).sum((-2, -1)) / count


def _group_rows_by_class(classes: Classes, pooler: str) -> dict[int, list[int]]:
    rows = defaultdict(list)
    for row, name in enumerate(name for branch in classes for name in branch):
        rows[name].append(row)
    if pooler == 'margin':  # The background's margin is 0 in every branch.
        rows[classes[0][0]] = [0]
    rows.pop(OTHER, None)
    return dict(rows)


def _gather_columns(x: Tensor, columns: Sequence[int]) -> Tensor:
    return x.gather(-1, torch.tensor(columns, device=x.device).expand(*x.shape[:-1], -1))
