"""Replacements for the layers that an export would specialize to the traced input size."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import VisionTransformer
from mmseg.models.utils.embed import AdaptivePadding
from torch import Tensor, nn

from ..compat import replace_position_embedding
from ..models.utils.module_replacement import replace_module


def enable_dynamic_shapes(model: nn.Module) -> None:
    """Replace ``model``'s adaptive pooling, patch padding and position embedding, in place."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.AdaptiveAvgPool2d):
            replace_module(model, name, _DynamicAvgPool2d(module.output_size))
        elif isinstance(module, AdaptivePadding) and module.padding == 'corner':
            replace_module(model, name, _DynamicPadding(module.kernel_size, module.stride))
        elif isinstance(module, VisionTransformer):
            replace_position_embedding(module, partial(_add_resized_positions, module))


def round_up(length: Any, divisor: int) -> int:
    """Round ``length``, which may be symbolic, up to a multiple of ``divisor``."""
    return (length + divisor - 1) // divisor * divisor


class _DynamicAvgPool2d(nn.Module):
    """Adaptive average pooling as two matrix products. The ONNX operator needs a fixed input size."""

    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.sizes = (output_size, output_size) if isinstance(output_size, int) else output_size

    def forward(self, x: Tensor) -> Tensor:
        def build_matrix(length: int, bins: int) -> Tensor:
            pixel, index = torch.arange(length), torch.arange(bins)[:, None]
            inside = ((pixel + 1) * bins > index * length) & (pixel * bins < (index + 1) * length)
            return inside.float() / inside.float().sum(1, keepdim=True)

        rows, columns = map(build_matrix, x.shape[2:], self.sizes)
        return rows @ x @ columns.T


class _DynamicPadding(nn.Module):
    """Pads the bottom and right to a whole number of patches, without branching on the size."""

    def __init__(self, patch: tuple[int, int], stride: tuple[int, int]) -> None:
        super().__init__()
        self.patch, self.stride = patch, stride

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (
            round_up(side, stride) - stride + patch - side
            for side, patch, stride in zip(x.shape[2:], self.patch, self.stride, strict=True)
        )
        return F.pad(x, (0, columns, 0, rows))


def _add_resized_positions(vit: Any, patches: Tensor, shape: Any, positions: Tensor) -> Tensor:
    stored_shape = [side // vit.patch_size for side in vit.img_size]
    return patches + vit.resize_pos_embed(positions, shape, stored_shape, vit.interpolate_mode)
