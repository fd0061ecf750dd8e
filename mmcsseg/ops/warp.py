"""Warping a map along a learned flow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precomputed_gradient import get_accumulation_dtype


def flow_warp(x: Tensor, flow: Tensor) -> Tensor:
    """Sample ``x`` bilinearly at each pixel's coordinates plus its flow, with zero padding.

    Args:
        x: (B, C, H, W).
        flow: (B, 2, H, W), horizontal and then vertical. As in Li et al., ECCV 2020
            (https://arxiv.org/abs/2007.10035), one unit is (W - 1) / 2W pixels.

    Returns:
        The warped (B, C, H, W) map.
    """
    if x.ndim != 4 or flow.shape != (x.shape[0], 2, *x.shape[2:]):
        raise ValueError(
            f'x must be (B, C, H, W) and flow (B, 2, H, W), got {tuple(x.shape)} and {tuple(flow.shape)}'
        )
    # Half precision cannot represent the coordinates of a large map.
    dtype, (height, width) = get_accumulation_dtype(x), x.shape[2:]
    # ONNX export would make the length of a linspace constant.
    coordinates = (torch.arange(side, dtype=dtype, device=x.device) for side in (width, height))
    columns, rows = (2 * axis / axis.max().clamp_min(1) - 1 for axis in coordinates)
    flow = flow.to(dtype)
    grid = torch.stack([columns + flow[:, 0] / width, rows[:, None] + flow[:, 1] / height], 3)
    if torch.are_deterministic_algorithms_enabled() and (x.requires_grad or grid.requires_grad):
        return _sample_by_gathering(x.to(dtype), grid).to(x.dtype)
    return F.grid_sample(x.to(dtype), grid, align_corners=True).to(x.dtype)


def _sample_by_gathering(x: Tensor, grid: Tensor) -> Tensor:
    """Replace ``grid_sample``, whose backward pass is nondeterministic on CUDA."""
    batch, _, height, width = x.shape
    column, row = (grid[..., 0] + 1) / 2 * (width - 1), (grid[..., 1] + 1) / 2 * (height - 1)
    left, top = column.detach().floor(), row.detach().floor()
    samples, total = torch.arange(batch, device=x.device).view(-1, 1, 1), torch.zeros_like(x)
    for y, row_weight in ((top.long(), top + 1 - row), (top.long() + 1, row - top)):
        columns = ((left.long(), left + 1 - column), (left.long() + 1, column - left))
        for u, column_weight in columns:
            weight = row_weight * column_weight * ((y >= 0) & (y < height) & (u >= 0) & (u < width))
            corner = x[samples, :, y.clamp(0, height - 1), u.clamp(0, width - 1)]
            total = total + (corner * weight[..., None]).permute(0, 3, 1, 2)
    return total
