"""The filter matrices that the kernels and their reference implementations share."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOWS = (4, 8, 12, 16, 20, 24)


@lru_cache(maxsize=64)
def build_box_grams(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Build FᵀF for each zero-padded moving sum F: the number of windows that contain both indices.

    Returns:
        (windows, length, length). The counts are small integers, exact in any float dtype.
    """
    index = torch.arange(length, device=device)
    low, high = torch.minimum(index[:, None], index), torch.maximum(index[:, None], index)
    counts = [(low + k // 2).clamp_max(length) - (high - k // 2).clamp_min(-1) for k in WINDOWS]
    return torch.stack(counts).clamp_min(0).to(dtype)


@lru_cache(maxsize=64)
def build_term_weights(
    spatial: float, channel: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the loss weight of each window size, followed by that of the channel term."""
    weights = [*(spatial / len(WINDOWS) / k**2 for k in WINDOWS), channel / 3]
    return torch.tensor(weights, dtype=dtype, device=device)


def compute_weighted_norms(squared: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce (samples, terms) ``squared`` norms with (terms,) ``weights``.

    Returns:
        The summed loss, and the (samples, terms) coefficient of each FᵀF D in (∂loss/∂S) / S.
    """
    norms = squared.clamp_min(0).sqrt()
    return (norms * weights).sum(), torch.where(norms > 0, -2 * weights / norms, 0)


@lru_cache(maxsize=64)
def build_interpolation_matrix(
    input_size: int, output_size: int, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the (output_size, input_size) matrix of linear interpolation along one axis."""
    identity = torch.eye(input_size, dtype=dtype, device=device)[None]
    matrix = F.interpolate(identity, output_size, mode='linear', align_corners=align_corners)
    return matrix[0].T.contiguous()
