"""The body/edge neck of Li et al., ECCV 2020 (https://arxiv.org/abs/2007.10035)."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmcv.cnn import build_norm_layer
from mmengine.model import BaseModule
from mmseg.models import DepthwiseSeparableASPPHead
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...ops import flow_warp
from ...utils.errors import InputError
from ...utils.validation import PositiveInt
from ..utils.classifiers import has_own_outputs

_MIN_SIDE = 7


def resize_like(x: Tensor, template: Tensor) -> Tensor:
    """Resize ``x`` bilinearly to the height and width of ``template``."""
    # CUDA's autocast would make a float32 copy of the widest maps in the network.
    with torch.autocast(x.device.type, enabled=False):
        return F.interpolate(x, template.shape[2:], mode='bilinear', align_corners=True)


class BodyOutput(NamedTuple):
    """The warped map, the input minus the warped map, and the (B, 2, h, w) flow."""

    body: Tensor
    residual: Tensor
    flow: Tensor


@MODELS.register_module()
class BodyGeneration(nn.Module):
    """Warps a (B, C, h, w) map along a learned flow that points toward object interiors.

    Args:
        channels: C, the number of channels.
        norm_cfg: The config of the norm layers; by default BatchNorm.
    """

    min_dummy_size = 32 * _MIN_SIDE

    def __init__(self, channels: int, norm_cfg: dict | None = None) -> None:
        super().__init__()
        options: dict[str, Any] = {'stride': 2, 'groups': channels, 'bias': True}
        self.down = nn.Sequential(
            *(build_conv_norm_relu(channels, channels, norm_cfg, **options) for _ in range(2))
        )
        self.flow = nn.Conv2d(2 * channels, 2, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> BodyOutput:
        if x.shape[2] < _MIN_SIDE or x.shape[3] < _MIN_SIDE:
            raise InputError(
                f'The body/edge neck got a feature map of {x.shape[2]}x{x.shape[3]}, but needs '
                f'{_MIN_SIDE}x{_MIN_SIDE}: use larger images, or a backbone with less stride.'
            )
        flow = self.flow(torch.cat([x, resize_like(self.down(x), x)], 1))
        body = flow_warp(x, flow)
        return BodyOutput(body, x - body, flow)


@MODELS.register_module()
class EdgePreservation(nn.Module):
    """Fuses the warp's residual with a low-level map into edge features at that map's size.

    Args:
        channels: The number of channels of the residual and of the result.
        low_channels: The number of channels of the low-level map.
        fine_channels: The number of channels to which the low-level map is reduced.
    """

    def __init__(self, channels: int, low_channels: int, fine_channels: int = 48) -> None:
        super().__init__()
        self.fine = nn.Conv2d(low_channels, fine_channels, 1, bias=False)
        self.fusion = nn.Conv2d(channels + fine_channels, channels, 1, bias=False)

    def forward(self, residual: Tensor, low: Tensor) -> Tensor:
        # A 1x1 convolution commutes with upsampling, so the residual's half runs before upsampling.
        weight, channels = self.fusion.weight, residual.shape[1]
        coarse = F.conv2d(residual, weight[:, :channels])
        return resize_like(coarse, low) + F.conv2d(self.fine(low), weight[:, channels:])


class NeckOutputs(tuple):
    """The feature maps for the heads, with attributes for the neck's losses and visualization."""

    body: Tensor
    edge: Tensor
    flow: Tensor


@MODELS.register_module()
class BodyEdgeNeck(BaseModule):
    """Splits a feature map into body and edge features, and recombines them.

    With a ``context``, as published, one map is appended to the backbone's: the context's output
    concatenated with body + edge, at the low-level map's size and with twice the context's channels.
    Without one, body + edge replaces the map that was split, so that any head can follow.

    Args:
        low_channels: The number of channels of the low-level map.
        context: The config of a head, such as ``ASPPHead``, ``PSPHead`` or ``FCNHead``. Its
            classifier is removed, and it has no dropout by default.
        in_channels: Without a ``context``, the number of channels of the map to split.
        in_index: Without a ``context``, the index of that map among the backbone's outputs.
        low_index: The index of the low-level map among the backbone's outputs.
        fine_channels: The number of channels to which the low-level map is reduced.
        norm_cfg: The config of the norm layers, the context's included; by default BatchNorm.
        init_cfg: As for mmengine's ``BaseModule``.
    """

    def __init__(
        self,
        low_channels: PositiveInt,
        context: dict | None = None,
        in_channels: PositiveInt | None = None,
        in_index: int = -1,
        low_index: int = 0,
        fine_channels: PositiveInt = 48,
        norm_cfg: dict | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if (context is None) == (in_channels is None):
            raise InputError('BodyEdgeNeck takes either a context or in_channels.')
        self.in_index, self.low_index = in_index, low_index
        self.fine_channels, self.norm_cfg = fine_channels, norm_cfg or {'type': 'BN'}
        head: Any = _build_context(context, self.norm_cfg) if context else None
        self.context = head
        self.channels: int = in_channels or head.channels
        self.body = BodyGeneration(self.channels, norm_cfg)
        self.edge = EdgePreservation(self.channels, low_channels, fine_channels)

    def forward(self, inputs: Sequence[Tensor]) -> NeckOutputs:
        maps, low = list(inputs), inputs[self.low_index]
        if self.context is None:
            body, residual, flow = self.body(inputs[self.in_index])
            edge = self.edge(residual, resize_like(low, body))
            maps[self.in_index] = edge + body
        else:
            context = self.context(inputs)
            body, residual, flow = self.body(context)
            edge = self.edge(residual, low)
            maps.append(torch.cat([resize_like(context, low), edge + resize_like(body, low)], 1))
        outputs = NeckOutputs(maps)
        outputs.body, outputs.edge, outputs.flow = body, edge, flow
        return outputs


def build_conv_norm_relu(
    in_channels: int, out_channels: int, norm_cfg: dict | None, bias: bool = False, **options: Any
) -> nn.Module:
    """Build a 3x3 convolution with PyTorch's default initialization, a norm and a ReLU."""
    conv = nn.Conv2d(in_channels, out_channels, 3, bias=bias, **options)
    _, norm = build_norm_layer(norm_cfg or {'type': 'BN'}, out_channels)
    return nn.Sequential(OrderedDict(conv=conv, norm=norm, relu=nn.ReLU(inplace=True)))


def _build_context(config: dict, norm_cfg: dict) -> Any:
    """Build a decode head that returns its classifier's input."""
    defaults = {'norm_cfg': norm_cfg, 'dropout_ratio': 0}
    head = MODELS.build({**defaults, **config, 'num_classes': 3, 'init_cfg': None})
    if not hasattr(head, 'conv_seg') or has_own_outputs(head):
        raise InputError(
            f'neck.context is {type(head).__name__}, which does not end in one classifier: use a '
            'head such as ASPPHead, or keep it as decode_head and set neck.in_channels.'
        )
    head.conv_seg = nn.Identity()
    if isinstance(head, DepthwiseSeparableASPPHead):  # The neck replaces its decoder.
        head.c1_bottleneck, head.sep_bottleneck = None, nn.Identity()
    return head
