"""Constant tensors that are copied to a device once, since each copy synchronizes the host."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor


def get_index_tensor(indices: Iterable[int], device: torch.device) -> Tensor:
    """Return ``indices`` as a cached int64 tensor on ``device``. It must not be modified."""
    return _create_index_tensor(tuple(indices), device)


def is_in(values: Tensor, indices: Iterable[int]) -> Tensor:
    """Return whether each of ``values`` is in ``indices``; ``torch.isin`` may synchronize with the host."""
    return (values[..., None] == get_index_tensor(indices, values.device)).any(-1)


@lru_cache(maxsize=256)
def _create_index_tensor(indices: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(indices, dtype=torch.int64, device=device)
