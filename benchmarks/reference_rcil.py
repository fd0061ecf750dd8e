"""A direct implementation of RCIL's losses: the baseline, and the tests' reference."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pooled_cube_spatial(student: Tensor, teacher: Tensor) -> Tensor:
    """Six average poolings of each squared map."""
    s, t = student.square(), teacher.square()
    distances = [
        _compute_distance(F.avg_pool2d(t, k, 1, k // 2), F.avg_pool2d(s, k, 1, k // 2))
        for k in range(4, 25, 4)
    ]
    return torch.stack(distances).mean()


def pooled_cube_channel(student: Tensor, teacher: Tensor) -> Tensor:
    """An average pooling along the channels of each squared map."""
    s, t = (x.square().transpose(1, 2) for x in (student, teacher))
    return _compute_distance(*(F.avg_pool2d(x, (3, 1), 1, (1, 0)) for x in (t, s)))


def upsample(logits: Tensor, size: tuple[int, ...], align_corners: bool = False) -> Tensor:
    """Logits at the labels' size."""
    return F.interpolate(logits, size, mode='bilinear', align_corners=align_corners)


def unbiased_cross_entropy(logits: Tensor, labels: Tensor, num_old: int) -> Tensor:
    """MiB's cross-entropy on full-size logits."""
    total = logits.logsumexp(1, keepdim=True)
    old = logits[:, :num_old].logsumexp(1, keepdim=True)
    log_probabilities = torch.cat([old, logits[:, 1:]], 1) - total
    labels = labels.masked_fill(labels < num_old, 0)
    return F.nll_loss(log_probabilities, labels, ignore_index=255, reduction='none').mean()


def unbiased_distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """MiB's distillation on full-size logits."""
    num_old = teacher.shape[1]
    total = student.logsumexp(1, keepdim=True)
    background = torch.cat([student[:, :1], student[:, num_old:]], 1).logsumexp(1) - total[:, 0]
    q = teacher.softmax(1)
    objects = (q[:, 1:] * (student[:, 1:num_old] - total)).sum(1)
    return -(q[:, 0] * background + objects).mean() / num_old


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Plain distillation over the old classes."""
    return -(teacher.softmax(1) * student[:, : teacher.shape[1]].log_softmax(1)).mean()


def _compute_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).flatten(1).norm(dim=1).mean()


def pooled_cube_loss(
    student: list[Tensor], teacher: list[Tensor], weights: tuple[float, ...]
) -> Tensor:
    """Both terms over five feature maps and the low-resolution logits."""
    a, a_last, b, b_last = weights
    total, num_old = student[5].shape[1], teacher[5].shape[1]
    background = student[5][:, :1] + student[5][:, num_old:].sum(1, keepdim=True)
    student = [*student[:5], torch.cat([background, student[5][:, 1:num_old]], 1)]
    pairs = [(s.float(), t.float()) for s, t in zip(student, teacher, strict=True)]
    spatial = sum(
        w * pooled_cube_spatial(*p) for w, p in zip([a] * 5 + [a_last], pairs, strict=True)
    )
    channel = sum(
        w * pooled_cube_channel(*p) for w, p in zip([b] * 4 + [b_last], pairs[:5], strict=True)
    )
    return (total / (total - num_old)) ** 0.5 * (spatial / 6 + channel / 5)


def step_optimizer(
    loss: Tensor, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler
) -> Tensor:
    """Run the backward pass and one update, and return the detached loss."""
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()
