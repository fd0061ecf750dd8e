"""Autograd support for losses that compute their gradient together with their value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Evaluate = Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]


class _PrecomputedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, evaluate: Evaluate, needs_gradient: bool) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            value, gradient = evaluate(x, needs_gradient)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * output_gradient, None, None


def apply_precomputed_gradient(x: Tensor, evaluate: Evaluate) -> Tensor:
    """Return the scalar of ``evaluate(x, needs_gradient)``, whose second result is its gradient.

    Nothing but that gradient is kept for the backward pass.
    """
    return _PrecomputedGradient.apply(x, evaluate, x.requires_grad and torch.is_grad_enabled())


def get_accumulation_dtype(x: Tensor) -> torch.dtype:
    """Return ``x``'s dtype promoted to float32, since squares and long sums overflow float16."""
    return torch.promote_types(x.dtype, torch.float32)


def allocate_gradient(x: Tensor) -> Tensor:
    """Allocate ``x``'s gradient. For float16 it is float32, to avoid underflow before loss scaling."""
    return torch.empty_like(x, dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)
