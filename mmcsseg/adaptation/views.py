"""The augmented copies of an image."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..compat import is_normalizing, swaps_channels
from .scales import compute_default_scales
from .settings import Adaptation

_LUMA = (0.299, 0.587, 0.114)


def generate_views(
    image: Tensor, settings: Adaptation, preprocessor: Any, min_side: int = 1
) -> Iterator[tuple[Tensor, bool]]:
    """Yield each view of a normalized (1, C, H, W) image, and whether it is mirrored."""
    for scale in settings.scales or compute_default_scales(image.shape[2:], settings):
        plain = rescale_image(image, scale, min_side)
        for variant in settings.variants:
            view = _to_grayscale(plain, preprocessor) if 'grey' in variant else plain
            yield (view.flip(3), True) if 'mirror' in variant else (view, False)


def rescale_image(image: Tensor, scale: float, min_side: int) -> Tensor:
    """Resize ``image`` by ``scale``, rounding down, but to no side below ``min_side``."""
    if min_side > 1:
        scale = max(scale, min_side / min(image.shape[2:]))
    height, width = (max(min_side, int(scale * side)) for side in image.shape[2:])
    return resize_image(image, (height, width))


def resize_image(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize with antialiased bilinear interpolation, as Pillow does."""
    if image.shape[2:] == size:
        return image
    return F.interpolate(image, size, mode='bilinear', antialias=True)


def _to_grayscale(image: Tensor, preprocessor: Any) -> Tensor:
    if image.shape[1] != 3:
        return image
    mean, std = (preprocessor.mean, preprocessor.std) if is_normalizing(preprocessor) else (0, 1)
    luma = image.new_tensor(_LUMA if swaps_channels(preprocessor) else _LUMA[::-1])
    gray = ((image * std + mean) * luma.view(3, 1, 1)).sum(1, keepdim=True)
    return (gray.expand_as(image) - mean) / std
