"""Selecting the device on which a command runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeAlias

import torch
from mmengine.device import get_device

from ..compat import override_mmengine_device
from .errors import InputError

DeviceSource: TypeAlias = str | torch.device | None


def select_device(device: DeviceSource = None) -> torch.device:
    """Validate ``device``.

    Args:
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``. By default that of the enclosing
            :func:`use_device`, or else CUDA if it is available, or else the CPU.

    Returns:
        An available CPU or CUDA device.
    """
    if device is None:  # mmengine's own choice may be mps.
        return torch.device('cuda' if get_device() == 'cuda' else 'cpu')
    match = re.fullmatch(r'cpu(?::0)?|(cuda)(?::(0|[1-9][0-9]*))?', str(device))
    if not match:
        is_mps = str(device).startswith('mps')
        reason = ' (mps has no float64, which the methods need)' if is_mps else ''
        raise InputError(f'device must be cpu, cuda or cuda:N, not {str(device)!r}{reason}.')
    if not match[1]:
        return torch.device('cpu')
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[2] or 0) >= device_count:
        available = ', '.join(['cpu', *(f'cuda:{index}' for index in range(device_count))])
        raise InputError(f'device {device} is not available: torch finds only {available}.')
    return torch.device(match[0])


@contextmanager
def use_device(device: DeviceSource, launcher: str = 'none') -> Iterator[torch.device]:
    """Make ``device`` the current one of torch and mmengine, and yield it.

    Args:
        device: As for :func:`select_device`.
        launcher: mmengine's launcher. Any but ``'none'`` assigns each process its own GPU.
    """
    selected = select_device(device)
    has_index = selected.index is not None
    if has_index and launcher != 'none':
        raise InputError(
            f'launcher {launcher} assigns each process its own GPU, so device must be cuda, not '
            f'{selected}: select the GPUs with CUDA_VISIBLE_DEVICES.'
        )
    with (
        override_mmengine_device(selected.type),
        torch.cuda.device(selected) if has_index else nullcontext(),
    ):
        yield selected
