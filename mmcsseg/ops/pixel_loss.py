"""Cross-entropy and distillation on upsampled logits, without keeping the upsampled logits.

The unbiased forms are MiB's (Cermelli et al., CVPR 2020, https://arxiv.org/abs/2002.00718).
Every term is averaged over all pixels: an ignored pixel adds no cross-entropy but still counts.
"""

from functools import partial

import torch
from torch import Tensor

from .backend import dispatch
from .chunked_upsampling import ChunkIndex, exp_shifted_, sum_over_chunks
from .labels import ANY_OLD, IGNORE, MAX_CLASSES, PixelTargets
from .precomputed_gradient import apply_precomputed_gradient


def pixel_loss(logits: Tensor, targets: PixelTargets) -> Tensor:
    """Compute weighted cross-entropy plus weighted distillation.

    Args:
        logits: (B, N, h, w), upsampled here to ``targets.size``.
        targets: The labels, the teacher's logits, which get no gradient, and the weights.

    Returns:
        The scalar mean loss.
    """
    _check_shapes(logits, targets)
    evaluate = partial(dispatch, 'pixel_loss_kernel', evaluate_reference)
    return apply_precomputed_gradient(logits, partial(evaluate, arguments=(targets,)))


def unbiased_cross_entropy(logits: Tensor, labels: Tensor, num_old: int) -> Tensor:
    """Compute a cross-entropy in which a label below ``num_old`` means any old class.

    Args:
        logits: (B, N, h, w), upsampled here to the labels' size.
        labels: (B, H, W) class indices, or 255 to ignore.
        num_old: The number of old classes, background included.

    Returns:
        The scalar mean loss.
    """
    labels = labels.masked_fill(labels < num_old, ANY_OLD)
    return pixel_loss(logits, PixelTargets((labels.shape[-2], labels.shape[-1]), num_old, labels))


def unbiased_distillation(
    student: Tensor, teacher: Tensor, size: tuple[int, int] | None = None
) -> Tensor:
    """Compute a distillation loss in which the teacher's background also covers the student's new classes.

    Args:
        student: (B, N, h, w) logits, background first and new classes last.
        teacher: (B, num_old, h, w) logits. It gets no gradient.
        size: The (H, W) at which to compare them; by default (h, w).

    Returns:
        The scalar mean loss.
    """
    height, width = size or student.shape[-2:]
    return pixel_loss(student, PixelTargets((height, width), teacher.shape[1], teacher=teacher))


def _check_shapes(logits: Tensor, targets: PixelTargets) -> None:
    if logits.ndim != 4 or not 0 <= targets.num_old <= logits.shape[1] <= MAX_CLASSES:
        raise ValueError(
            f'logits must be (B, N, h, w) with num_old <= N <= {MAX_CLASSES}, '
            f'got {tuple(logits.shape)} and num_old={targets.num_old}'
        )
    batch, _, height, width = logits.shape
    for name, actual, expected in (
        ('labels', targets.labels, (batch, *targets.size)),
        ('teacher', targets.teacher, (batch, targets.num_old, height, width)),
    ):
        if actual is not None and actual.shape != expected:
            raise ValueError(f'{name} must have shape {expected}, got {tuple(actual.shape)}')


def evaluate_reference(
    logits: Tensor, needs_gradient: bool, targets: PixelTargets
) -> tuple[Tensor, Tensor | None]:
    """Compute the loss and its gradient in plain torch, one chunk of pixels at a time."""
    channels, label_weights = logits.shape[1], targets.expand_label_weight(logits)[:, None]

    def overwrite(chunk: Tensor, index: ChunkIndex) -> Tensor:
        labels = None if targets.labels is None else targets.labels[:, None][index]
        z, teacher = chunk[:, :channels], chunk[:, channels:]
        return _overwrite_with_gradient(z, teacher, labels, label_weights[index], targets)

    loss, gradient = sum_over_chunks(
        logits, targets.size, targets.align_corners, needs_gradient, overwrite, targets.teacher
    )
    pixel_count = label_weights.numel()
    return loss / pixel_count, None if gradient is None else gradient.div_(pixel_count)


def _overwrite_with_gradient(
    z: Tensor, teacher: Tensor, labels: Tensor | None, label_weight: Tensor, targets: PixelTargets
) -> Tensor:
    """Return the summed loss of full-size logits ``z``, and overwrite ``z`` with its gradient.

    Old and new channels get separate softmaxes, so that neither group underflows. Every
    term's gradient is then a per-pixel multiple of those two, minus its targets.
    """
    old, new = z[:, : targets.num_old], z[:, targets.num_old :]
    loss = z.new_zeros(())
    if labels is not None:
        any_old_weight = (labels == ANY_OLD) * (label_weight if targets.num_old else 0.0)
        labeled = (labels != ANY_OLD) & (labels != IGNORE)
        channel, labeled_weight = (labels * labeled).long(), labeled * label_weight
        loss -= (z.gather(1, channel) * labeled_weight).sum()
    if targets.teacher is not None:
        weight: Tensor | float = targets.distill_weight / targets.num_old
        if targets.spare_new and labels is not None:
            weight = weight * (channel < targets.num_old).to(z.dtype)
        merges_background = targets.unbiased and new.shape[1] > 0
        start = 1 if merges_background else 0
        _, total = exp_shifted_(teacher)
        q = teacher.mul_(weight / total)
        background = z[:, :1].clone()
        loss -= (q[:, start:] * old[:, start:]).sum()

    log_old, sum_old = exp_shifted_(old)
    log_new, sum_new = exp_shifted_(new)
    log_all = torch.logaddexp(log_old, log_new)
    # The loss is on_all * log_all + on_old * log_old, plus terms linear in z.
    all_weight, old_weight, new_weight = (torch.zeros_like(log_all) for _ in range(3))
    if labels is not None:
        all_weight += labeled_weight + any_old_weight
        old_weight -= any_old_weight
    if targets.teacher is not None:
        (all_weight if merges_background else old_weight).add_(weight)
        if merges_background:
            log_merged = torch.logaddexp(background, log_new)
            loss -= (q[:, :1] * log_merged).sum()
            new_weight -= q[:, :1] * (log_new - log_merged).exp_()
            q[:, :1] *= (background - log_merged).exp_()
    loss += (all_weight * log_all).sum()
    if targets.num_old:
        loss += (old_weight * log_old).sum()

    old *= old_weight.addcmul_(all_weight, (log_old - log_all).exp_()) / sum_old
    new *= new_weight.addcmul_(all_weight, (log_new - log_all).exp_()) / sum_new
    if targets.teacher is not None:
        old -= q
    if labels is not None:
        z.scatter_add_(1, channel, -labeled_weight)
    return loss
