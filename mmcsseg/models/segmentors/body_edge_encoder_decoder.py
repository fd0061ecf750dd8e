"""The segmentor that trains the body/edge neck, with heads that prediction never runs."""

from collections import OrderedDict
from typing import Any

import torch
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from mmseg.utils import add_prefix
from torch import Tensor, nn

from ... import ops
from ...utils.errors import InputError
from ..losses.body_edge_loss import BodyEdgeLoss
from ..losses.hard_pixel_loss import HardPixelLoss
from ..losses.pixel_cross_entropy import PixelCrossEntropy
from ..necks.body_edge_neck import BodyEdgeNeck, NeckOutputs, build_conv_norm_relu
from ..utils.growable import ConvSegAdapter, Growable


class BodyEdgeSupervision(nn.Module):
    """The body head, the edge head and their :class:`BodyEdgeLoss`.

    Args:
        neck: The neck whose outputs are supervised.
        num_classes: The number of outputs of the body head.
        channels: The number of hidden channels of the body head.
        **loss: The arguments of :class:`BodyEdgeLoss`.
    """

    def __init__(
        self, neck: BodyEdgeNeck, num_classes: int, channels: int = 256, **loss: Any
    ) -> None:
        super().__init__()
        self.body = build_conv_norm_relu(neck.channels, channels, neck.norm_cfg, padding=1)
        # Unlike the published classifier it has a bias, which suppresses classes not learned yet.
        self.conv_seg = nn.Conv2d(channels, num_classes, 1)
        hidden = build_conv_norm_relu(neck.channels, neck.fine_channels, neck.norm_cfg, padding=1)
        classifier = nn.Conv2d(neck.fine_channels, 1, 1, bias=False)
        self.edge = nn.Sequential(OrderedDict(hidden=hidden, out=classifier))
        self.loss = BodyEdgeLoss(**loss)

    def compute_logits(self, features: NeckOutputs) -> tuple[Tensor, Tensor]:
        """Return the (B, N, h, w) body logits and the (B, 1, h, w) edge logits, before upsampling."""
        return self.conv_seg(self.body(features.body)), self.edge(features.edge)

    def forward(self, features: NeckOutputs, cross_entropy: PixelCrossEntropy) -> dict[str, Tensor]:
        """Run both heads and :class:`BodyEdgeLoss`."""
        body_logits, edge_logits = self.compute_logits(features)
        with torch.autocast(body_logits.device.type, enabled=False):
            return self.loss(cross_entropy, body_logits, edge_logits)


@MODELS.register_module()
class BodyEdgeEncoderDecoder(EncoderDecoder, Growable):
    """An ``EncoderDecoder`` that trains its :class:`BodyEdgeNeck` with the neck's own losses.

    Args:
        supervision: The body head's ``channels`` (256), and the arguments of :class:`BodyEdgeLoss`.
        **kwargs: As for mmseg's ``EncoderDecoder``.
    """

    training_modules = ('supervision',)

    def __init__(self, *, supervision: dict | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        neck = getattr(self, 'neck', None)
        if not isinstance(neck, BodyEdgeNeck):
            raise InputError("BodyEdgeEncoderDecoder needs model.neck.type = 'BodyEdgeNeck'.")
        if self.out_channels == 1:
            raise InputError('The body loss needs one output per class: remove out_channels=1.')
        head = self.decode_head
        if type(head).loss is not BaseDecodeHead.loss or not hasattr(head, 'loss_decode'):
            raise InputError(
                f'{type(head).__name__} does not train on a map of logits, which the '
                "neck's losses need: keep the neck and use the head's own model.type."
            )
        self.supervision = BodyEdgeSupervision(neck, self.num_classes, **(supervision or {}))

    def resize_classes(self, num_classes: int) -> None:
        ConvSegAdapter(self.supervision).resize_classes(num_classes)

    def get_classifier(self) -> nn.Conv2d:
        return self.supervision.conv_seg

    def check_method(self, capabilities: set[str]) -> None:
        if 'sigmoid' in capabilities:
            raise InputError(
                "The neck's losses train a softmax, which SigmoidLoss would contradict: use "
                "model.type='EncoderDecoder' without supervision, or another method."
            )

    def compute_extra_losses(
        self, features: NeckOutputs, cross_entropy: PixelCrossEntropy
    ) -> dict[str, Tensor]:
        return self.supervision(features, cross_entropy)

    def _decode_head_forward_train(self, inputs: NeckOutputs, data_samples: list) -> dict:
        head = self.decode_head
        logits = head(inputs)
        # Some heads return their final logits first, followed by auxiliary logits.
        final_logits = logits[0] if isinstance(logits, tuple) else logits
        labels = torch.stack([sample.gt_sem_seg.data[0] for sample in data_samples])
        labels = labels.masked_fill(labels == head.ignore_index, ops.IGNORE)
        shares_pass = (
            isinstance(head.loss_decode, HardPixelLoss)
            and head.sampler is None
            and final_logits is logits
        )
        cross_entropy = PixelCrossEntropy(final_logits, labels, 0, head.align_corners)
        losses = self.supervision(inputs, cross_entropy)
        targets = cross_entropy.take_targets(head.loss_decode if shares_pass else None)
        losses['loss_hard_pixels'] = ops.pixel_loss(final_logits, targets)
        if not shares_pass:
            losses.update(add_prefix(head.loss_by_feat(logits, data_samples), 'decode'))
        return losses
