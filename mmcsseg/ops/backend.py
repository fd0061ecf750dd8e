"""The choice between a Triton kernel and its reference implementation.

A kernel is compared with the reference implementation at its first use for each dtype and
specialization. After a mismatch or a compile error it is not used again in this process.
"""

import importlib
import importlib.util
import logging
import math
import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Evaluate = Callable[..., tuple[Tensor, Tensor | None]]

_verified_specializations: set[Hashable] = set()
_disabled_kernels: set[str] = set()


def use_kernel(x: Tensor) -> bool:
    """Whether Triton kernels apply to ``x``. ``MMCSSEG_KERNELS=0`` disables them.

    A CPU tensor needs ``MMCSSEG_KERNELS=1`` and Triton's interpreter, which is only for tests.
    """
    setting = os.environ.get('MMCSSEG_KERNELS')
    if setting == '0' or x.dtype == torch.float64 or not x.numel() or not has_triton():
        return False
    if x.is_cuda:
        return torch.cuda.get_device_capability(x.device)[0] >= 8
    return setting == '1' and os.environ.get('TRITON_INTERPRET') == '1'


@cache
def has_triton() -> bool:
    """Whether Triton is installed; it is a dependency of torch on Linux."""
    return importlib.util.find_spec('triton') is not None


def dispatch(
    kernel_name: str, reference: Evaluate, x: Tensor, needs_gradient: bool, arguments: Sequence[Any]
) -> tuple[Tensor, Tensor | None]:
    """Compute a loss and its gradient with a verified kernel, or else with ``reference``.

    Args:
        kernel_name: A module of this package with the functions ``evaluate``,
            ``get_specialization`` (None for an unsupported input) and ``select_first_sample``.
        reference: The reference implementation. It has the signature of ``evaluate``.
        x: The (B, ...) input with respect to which the gradient is taken.
        needs_gradient: Whether to compute that gradient.
        arguments: The further arguments of ``evaluate``.

    Returns:
        The scalar loss, and the gradient or None.
    """
    kernel = None
    if kernel_name not in _disabled_kernels and use_kernel(x):
        try:
            with torch.cuda.device_of(x):
                kernel = _load_verified_kernel(kernel_name, reference, x, arguments)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's and the C compiler's errors share no base class.
            _disabled_kernels.add(kernel_name)
            logging.getLogger('mmcsseg').warning(
                'Using the slower PyTorch implementation in place of %s, which failed for %s '
                'input of shape %s: %r', kernel_name, x.dtype, tuple(x.shape), error,
            )  # fmt: skip
    with torch.cuda.device_of(x):  # Triton launches on the current device.
        return (kernel.evaluate if kernel else reference)(x, needs_gradient, *arguments)


def classify_integers(*values: int) -> tuple[tuple[bool, bool], ...]:
    """The properties of integer arguments for which Triton compiles a separate binary."""
    return tuple((value == 1, value % 16 == 0) for value in values)


def _load_verified_kernel(
    name: str, reference: Evaluate, x: Tensor, arguments: Sequence[Any]
) -> ModuleType | None:
    kernel = importlib.import_module(f'.{name}', __package__)  # Triton is optional.
    specialization = kernel.get_specialization(x, *arguments)
    if specialization is None:
        return None
    key = (name, x.device, x.dtype, specialization)
    if key in _verified_specializations:
        return kernel

    # Where the student equals its teacher the gradient is rounding error, which proves nothing.
    generator = torch.Generator(x.device).manual_seed(0)
    sample = x[:1].detach().clone()
    sample += torch.randn(sample.shape, generator=generator, device=x.device)
    sample_arguments = (sample, True, *kernel.select_first_sample(*arguments))
    expected: Any = reference(*sample_arguments)
    norms = [float(value.double().norm()) for value in expected]
    if not all(0 < norm < math.inf for norm in norms):
        return None  # All pixels are ignored, or the input has overflowed: verify on a later batch.
    tolerance = 2e-2 if x.dtype == torch.bfloat16 else 2e-3
    results = zip(
        ('value', 'gradient'), kernel.evaluate(*sample_arguments), expected, norms, strict=True
    )
    for quantity, actual, target, norm in results:
        error = float((actual.double() - target.double()).norm()) / norm
        if not error <= tolerance:
            raise ArithmeticError(f'its {quantity} has a relative error of {error:.1e}')
    _verified_specializations.add(key)
    return kernel
