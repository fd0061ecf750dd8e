"""Collating images and labels of different sizes into one padded batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ...ops import IGNORE


@dataclass
class PadCollator:
    """Stacks (image, labels) arrays, with the padding of ``SegDataPreProcessor``.

    A batch has (B, H, W, C) ``images``, (B, H, W) uint8 ``labels`` and, if any sample is padded,
    the (B, H, W) mask ``padding``.

    Args:
        size: The minimum (height, width).
        size_divisor: The height and width are rounded up to a multiple of this.
    """

    size: Sequence[int] | None = None
    size_divisor: int | None = None

    def __call__(self, samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, Tensor]:
        shapes = {labels.shape for _, labels in samples}
        divisor = self.size_divisor or 1
        height, width = (
            math.ceil(max(sides) / divisor) * divisor
            for sides in zip(*shapes, self.size or (1, 1), strict=True)
        )
        first = samples[0][0]
        shape = (len(samples), height, width)
        batch = {
            'images': _allocate((*shape, first.shape[2]), torch.from_numpy(first[:0].copy()).dtype),
            'labels': _allocate(shape, torch.uint8),
        }
        if shapes != {(height, width)}:
            batch['images'].zero_()
            batch['labels'].fill_(IGNORE)
            batch['padding'] = _allocate(shape, torch.bool).fill_(True)
        for index, (image, labels) in enumerate(samples):
            area = (index, slice(labels.shape[0]), slice(labels.shape[1]))
            batch['images'].numpy()[area] = image
            batch['labels'].numpy()[area] = labels
            if 'padding' in batch:
                batch['padding'][area] = False
        return batch


def _allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    # A worker fills shared memory directly, which avoids a copy when the batch is sent.
    tensor = torch.empty(shape, dtype=dtype)
    return tensor if get_worker_info() is None else tensor.share_memory_()
