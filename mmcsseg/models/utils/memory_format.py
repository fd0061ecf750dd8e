"""The choice between channels-last, which is faster, and NCHW, which works with every model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .dummy_forward import compute_logits, run_dummy_forward

_MIN_STRIDED_POINTWISE_CHANNELS = 8


def apply_memory_format(
    model: nn.Module, forward: Callable[[Tensor], Any] | None = None
) -> torch.memory_format:
    """Convert ``model`` in place to the fastest memory format that it supports.

    Args:
        model: A segmentor, already on its device.
        forward: Runs every module that will be used on a batch of images. The default predicts.

    Returns:
        The memory format, which the model's input must have too.
    """
    if not any(map(_corrupts_memory, model.modules())):
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        forward = forward or partial(compute_logits, model)
        try:
            # `Tensor.view` across the batch axis, as in DMNet's head, fails from two images on.
            run_dummy_forward(
                model, lambda x: forward(torch.cat([x, x]).to(memory_format=torch.channels_last))
            )
            return torch.channels_last
        except RuntimeError:
            pass  # Any error that the format did not cause recurs in NCHW.
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return torch.contiguous_format


def _corrupts_memory(module: nn.Module) -> bool:
    """Without AVX-512, oneDNN's channels-last backward pass of such a layer corrupts the heap."""
    return (
        isinstance(module, nn.Conv2d)
        and module.weight.is_cpu
        and module.kernel_size == (1, 1)
        and module.stride != (1, 1)
        and module.in_channels // module.groups < _MIN_STRIDED_POINTWISE_CHANNELS
    )
