"""Conversion between a convolution followed by batch norm and a single convolution."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def fold_norm(conv: nn.Conv2d, norm: _BatchNorm) -> tuple[Tensor, Tensor]:
    """Return the differentiable weight and bias that equal ``norm(conv(x))`` in eval mode."""
    mean, variance = _get_running_statistics(norm)
    scale = (variance + norm.eps).rsqrt()
    if norm.affine:
        scale = scale * norm.weight
    bias = scale * (-mean if conv.bias is None else conv.bias - mean)
    return conv.weight * scale.view(-1, 1, 1, 1), bias + norm.bias if norm.affine else bias


@torch.no_grad()
def unfold_norm(
    weight: Tensor, bias: Tensor, conv: nn.Conv2d, norm: _BatchNorm, moments: Tensor | None = None
) -> None:
    """Modify ``conv`` and ``norm`` in place so that ``norm(conv(x))`` equals the given convolution.

    Args:
        weight, bias: The parameters of the convolution to reproduce.
        conv, norm: The pair to modify. Each filter of ``conv`` keeps its L2 norm.
        moments: (2, C) mean and variance of the output, from which the running statistics are
            derived. If None they are kept, and are accurate if the filters keep their directions.
    """
    mean, variance = _get_running_statistics(norm)
    old_norms, new_norms = (w.flatten(1).norm(dim=1) for w in (conv.weight, weight))
    scale = torch.where((old_norms > 0) & (new_norms > 0), new_norms / old_norms, 1)
    scale = scale.copysign(norm.weight)
    if moments is not None:
        mean.copy_((moments[0] - bias) / scale + (0 if conv.bias is None else conv.bias))
        variance.copy_(moments[1] / scale.square())
    conv.weight.copy_(weight / scale.view(-1, 1, 1, 1))
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.bias.copy_(bias + scale * (mean if conv.bias is None else mean - conv.bias))


@torch.no_grad()
def create_conv_like(template: nn.Conv2d, weight: Tensor, bias: Tensor) -> nn.Conv2d:
    """Return a convolution with the geometry of ``template`` and copies of these parameters."""
    conv = nn.Conv2d(**{**get_conv_geometry(template), 'out_channels': len(weight)}, device='meta')
    conv.weight, conv.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
    return conv


def get_conv_geometry(conv: nn.Conv2d) -> dict:
    """Return the constructor arguments that give a convolution of the same shape."""
    names = 'in_channels out_channels kernel_size stride padding dilation groups padding_mode'
    return {name: getattr(conv, name) for name in names.split()}


def _get_running_statistics(norm: _BatchNorm) -> tuple[Tensor, Tensor]:
    if norm.running_mean is None or norm.running_var is None:
        raise ValueError('a norm with track_running_stats=False cannot be folded')
    return norm.running_mean, norm.running_var
