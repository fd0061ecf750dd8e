"""The operations of self-adaptation (Bahmani et al., TMLR 2023, https://arxiv.org/abs/2208.05788)."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .labels import IGNORE
from .precomputed_gradient import get_accumulation_dtype


class _ChannelMoments(torch.autograd.Function):
    """Adds a gradient to batch norm's statistics kernel, which is 20 times as fast as ``var_mean``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        unused = x.new_zeros((2, x.shape[1]), dtype=get_accumulation_dtype(x))
        mean, variance = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        pixel_count = x[:, 0].numel()
        slope = (2 * variance_gradient / pixel_count).view(-1, 1, 1)
        offset = (mean_gradient / pixel_count).view(-1, 1, 1) - slope * mean.view(-1, 1, 1)
        return torch.addcmul(offset, x, slope).to(x.dtype)


def compute_channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (C,) mean and biased variance of (B, C, H, W), in at least float32."""
    if torch.onnx.is_in_onnx_export():
        mean = x.mean((0, 2, 3))
        return mean, (x - mean[:, None, None]).square().mean((0, 2, 3))
    return _ChannelMoments.apply(x)


def self_adaptive_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    eps: float = 1e-5,
) -> Tensor:
    """Apply batch norm with each image's statistics mixed into the running statistics.

    Args:
        x: (B, C, H, W). Gradients flow through its statistics too.
        mean, variance: (C,) running statistics, which are not modified.
        weight, bias: (C,) affine parameters, or None.
        alpha: The weight of the image's statistics, from 0 to 1.
        eps: Added to the variance.

    Returns:
        The normalized (B, C, H, W) tensor.
    """
    if len(x) > 1:
        arguments = (mean, variance, weight, bias, alpha, eps)
        return torch.cat([self_adaptive_norm(image, *arguments) for image in x.split(1)])
    image_mean, image_variance = compute_channel_moments(x)
    mean = mean.lerp(image_mean.to(mean), alpha)
    variance = variance.lerp(image_variance.to(mean), alpha)
    if mean.requires_grad:
        # The fused kernel has no gradient for the statistics, so it flows through weight and bias.
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        weight = scale * (variance.detach() + eps).sqrt()
        bias = (mean.detach() - mean) * scale + (0 if bias is None else bias)
    return F.batch_norm(x, mean.detach(), variance.detach(), weight, bias, eps=eps)


def fuse_views(views: Iterable[tuple[Tensor, bool]], size: tuple[int, int]) -> Tensor:
    """Average the predictions for several views of an image.

    Args:
        views: For each view, its (1, K, h, w) probabilities and whether it is flipped horizontally.
        size: The (H, W) of the result.

    Returns:
        (1, K, H, W) probabilities.
    """
    total: Any = 0
    count = 0
    # Resizing is linear, so views of one size are added first.
    for _, group in groupby(views, lambda pair: pair[0].shape):
        unflipped = [view.flip(3) if mirrored else view for view, mirrored in group]
        count += len(unflipped)
        summed = sum(unflipped[1:], unflipped[0])
        total = F.interpolate(summed, size, mode='bilinear', align_corners=True).add_(total)
    return total.div_(count)


def confident_labels(probabilities: Tensor, threshold: float) -> Tensor:
    """Select pseudo-labels from (B, K, H, W) ``probabilities``.

    Returns:
        (B, H, W): the most probable class, where its probability exceeds ``threshold`` times that
        class's maximum in the image, and ``IGNORE`` elsewhere.
    """
    confidence, labels = probabilities.max(1)
    thresholds = threshold * probabilities.amax((2, 3)).gather(1, labels.flatten(1)).view_as(labels)
    return labels.masked_fill_(~(confidence > thresholds), IGNORE)
