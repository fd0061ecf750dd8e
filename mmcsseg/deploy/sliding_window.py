"""mmseg's sliding-window inference with no loop over the windows, so that ONNX can express it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def run_sliding_window(
    model: Any, image: Tensor, crop: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """Average ``model``'s logits over overlapping windows.

    Args:
        model: An ``EncoderDecoder``.
        image: (1, C, H, W).
        crop, stride: The (height, width) of a window, and the offset between windows.

    Returns:
        (1, N, H, W) logits.
    """
    height, width = image.shape[2:]
    row_count, column_count = map(_count_windows, (height, width), crop, stride)
    window = torch.arange(row_count * column_count)
    row = window // column_count
    rows = _get_window_pixels(row, height, crop[0], stride[0])
    columns = _get_window_pixels(window - row * column_count, width, crop[1], stride[1])
    logits = model(image[0, :, rows[:, :, None], columns[:, None]].transpose(0, 1))

    to_rows = _build_scatter_matrix(rows, logits.shape[2], height, model.align_corners)
    to_columns = _build_scatter_matrix(columns, logits.shape[3], width, model.align_corners)
    scattered = torch.einsum('nkyx,nxw->nykw', logits, to_columns)
    total = torch.einsum('nyh,nykw->khw', to_rows, scattered)
    return (total / (to_rows.sum(1).T @ to_columns.sum(1)))[None]


def _count_windows(side: int, length: int, stride: int) -> Any:
    return torch.sym_max(side - length + stride - 1, 0) // stride + 1


def _get_window_pixels(index: Tensor, side: int, length: Any, stride: int) -> Tensor:
    """Return the (windows, length) pixel indices along one axis. The last window ends at ``side``."""
    length = torch.sym_min(length, side)
    return (index * stride).clamp(max=side - length)[:, None] + torch.arange(length)


def _build_scatter_matrix(
    pixels: Tensor, logit_count: int, side: int, align_corners: bool
) -> Tensor:
    """Return the (windows, logit_count, side) matrix that upsamples and positions each window."""
    identity = (torch.arange(logit_count)[:, None] == torch.arange(logit_count)).float()[None]
    upsampling = F.interpolate(
        identity, pixels.shape[1], mode='linear', align_corners=align_corners
    )
    return upsampling @ (pixels[:, :, None] == torch.arange(side)).float()
