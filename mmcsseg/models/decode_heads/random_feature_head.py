"""The head that ``mmcsseg learn`` fits in closed form."""

from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor

from ...ops.edge_refinement import refine_along_edges
from ...utils.validation import PositiveInt


@MODELS.register_module()
class RandomFeatureHead(BaseDecodeHead):
    """A linear classifier on [f, ReLU(P f)], for features f and a fixed random matrix P.

    Args:
        in_channels: The number of channels of f.
        expansion: The number of rows of P.
        follow_edges: Refine the logits along the edges of the last input, which must be an image.
        **kwargs: As for mmseg's ``BaseDecodeHead``. ``dropout_ratio`` defaults to 0.
    """

    projection: Tensor

    def __init__(
        self,
        in_channels: int,
        expansion: PositiveInt = 2048,
        follow_edges: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, in_channels + expansion, **{'dropout_ratio': 0, **kwargs})
        self.follow_edges = follow_edges
        generator = torch.Generator().manual_seed(0)
        projection = torch.randn(expansion, in_channels, 1, 1, generator=generator)
        self.register_buffer('projection', projection / in_channels**0.5)

    def forward(self, inputs: Any) -> Tensor:
        features = self._transform_inputs(inputs)
        expanded = torch.cat([features, F.conv2d(features, self.projection).relu()], 1)
        # Half precision cannot resolve the small color differences that guide the refinement.
        with torch.autocast(features.device.type, enabled=False):
            logits = self.cls_seg(expanded.float())
            return refine_along_edges(logits, inputs[-1].float()) if self.follow_edges else logits
