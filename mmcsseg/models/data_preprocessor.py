"""mmseg's input normalization, vectorized over a training batch."""

from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from mmseg.models import SegDataPreProcessor
from torch import Tensor

from ..compat import is_normalizing, swaps_channels
from ..utils.errors import InputError


class BatchPreprocessor(BaseDataPreprocessor):
    """Applies a model's ``SegDataPreProcessor``, ``base``, to a stacked uint8 batch on the device."""

    def __init__(self, base: Any) -> None:
        if type(base).forward is not SegDataPreProcessor.forward or base.batch_augments:
            raise InputError(
                'model.data_preprocessor must be a SegDataPreProcessor without batch_augments, '
                'which would mix labeled and unlabeled pixels.'
            )
        super().__init__(non_blocking=True)
        self.base = base

    def forward(self, data: dict[str, Tensor], training: bool = True) -> dict[str, Tensor]:
        """Move a batch to the device and normalize its images.

        Args:
            data: ``images`` (B, H, W, C), ``labels`` (B, H, W) and optionally ``padding``, a
                (B, H, W) mask of the padded pixels.
            training: Unused; part of mmengine's interface.

        Returns:
            Float32 ``images`` (B, C, H, W), and ``labels``.
        """
        data = self.cast_data(data)
        images = data['images'].permute(0, 3, 1, 2)
        if swaps_channels(self.base) and images.shape[1] == 3:
            images = images.flip(1)
        images = images.to(torch.float32)
        if is_normalizing(self.base):
            images = (images - self.base.mean).div_(self.base.std)
        if 'padding' in data:
            images.masked_fill_(data['padding'][:, None], self.base.pad_val)
        return {'images': images, 'labels': data['labels']}
