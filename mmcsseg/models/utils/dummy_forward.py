"""Running a segmentor on a dummy image to inspect it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from ...utils.errors import InputError

_DUMMY_SIZE = 128


def compute_logits(model: Any, images: Tensor) -> Tensor:
    """Return a segmentor's logits: before upsampling, unless its head overrides prediction."""
    head = getattr(model, 'decode_head', None)
    if head is None or all(
        getattr(type(head), name, None) is getattr(BaseDecodeHead, name)
        for name in ('predict', 'predict_by_feat')
    ):
        return model(images)
    shapes = dict.fromkeys(('ori_shape', 'img_shape', 'pad_shape'), images.shape[2:])
    return model.encode_decode(images, [dict(shapes) for _ in images])


@torch.no_grad()
def run_dummy_forward(model: nn.Module, forward: Callable[[Tensor], Any] | None = None) -> Any:
    """Run ``model`` in eval mode on a fixed image, preserving its modes and the random state.

    Args:
        model: A segmentor.
        forward: Called with the (1, C, H, W) image; by default :func:`compute_logits`.

    Returns:
        The result of ``forward``.
    """
    first_conv = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    side = max(getattr(module, 'min_dummy_size', _DUMMY_SIZE) for module in model.modules())
    shape = (1, first_conv.in_channels, side, side)
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(first_conv.weight)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        return forward(image) if forward else compute_logits(model, image)
    finally:
        for module, training in modes.items():
            module.training = training


def get_min_input_size(model: nn.Module) -> int:
    """Return the smallest accepted image side, as a multiple of 8; 1 if the model has no limit."""

    def find_min_size(image: Tensor) -> int:
        for side in range(8, image.shape[2], 8):
            with suppress(InputError):
                compute_logits(model, image[..., :side, :side])
                return side
        return image.shape[2]

    has_limit = any(hasattr(module, 'min_dummy_size') for module in model.modules())
    return run_dummy_forward(model, find_min_size) if has_limit else 1
