"""The backbone that ``mmcsseg learn`` uses for closed-form fits."""

from functools import partial

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor

from ...utils.errors import InputError
from ..utils.pretrained import create_timm_model

_GUIDE_SCALE = 4


@MODELS.register_module()
class TimmFeatures(BaseModule):
    """Returns a timm model's last features, layer-normalized, and a downscaled copy of the image.

    For a hierarchical model it concatenates the last two stages, since the last is too coarse.

    Args:
        model_name: Any timm transformer or convolutional network with ``forward_intermediates``.
        weights: A local weights file to load instead of downloading.
        init_cfg: As for mmengine's ``BaseModule``.

    Attributes:
        channels: The number of feature channels.
    """

    def __init__(
        self, model_name: str, weights: str | None = None, init_cfg: dict | None = None
    ) -> None:
        super().__init__(init_cfg)
        self.model_name, self.weights = model_name, weights
        self.network = create_timm_model(model_name)
        layers = getattr(self.network, 'feature_info', None)
        if not hasattr(self.network, 'forward_intermediates') or not layers or len(layers) < 2:
            raise InputError(
                f'timm gives no feature maps for {model_name}: choose another --backbone.'
            )
        self.is_plain_transformer = layers[0]['reduction'] == layers[-1]['reduction']
        last = len(layers) - 1
        self.layers = [last] if self.is_plain_transformer else [last - 1, last]
        self.stride = layers[self.layers[0]]['reduction']
        self.channels = sum(layers[index]['num_chs'] for index in self.layers)

    def init_weights(self) -> None:
        pretrained = create_timm_model(self.model_name, pretrained=True, file=self.weights)
        self.network.load_state_dict(pretrained.state_dict())

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # Resizing, unlike padding, keeps the feature map aligned with the image.
        stride, resize = self.stride, partial(F.interpolate, mode='bilinear')
        size = [torch.sym_max(1, (side + stride // 2) // stride) for side in images.shape[2:]]
        images = resize(images, [side * stride for side in size])
        maps = self.network.forward_intermediates(
            images, indices=self.layers, norm=True, intermediates_only=True
        )
        if not self.is_plain_transformer:
            maps = [resize(x, size) for x in maps]
        maps = [F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]) for x in maps]
        guide = F.avg_pool2d(resize(images, [side * 4 * _GUIDE_SCALE for side in size]), 4)
        return torch.cat(maps, 3).permute(0, 3, 1, 2), guide
