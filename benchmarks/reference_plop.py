"""A direct implementation of PLOP: the baseline, and the tests' reference."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference_rcil import step_optimizer, upsample


def local_pod(student: Tensor, teacher: Tensor) -> Tensor:
    """Split each squared map into regions, and concatenate all their row and column means."""

    def compute_embedding(x: Tensor) -> Tensor:
        x, means = x.square(), []
        for scale in (s for s in (1, 2, 4) if s <= min(x.shape[2:])):
            height, width = (side // scale for side in x.shape[2:])
            for top in range(0, scale * height, height):
                for left in range(0, scale * width, width):
                    region = x[..., top : top + height, left : left + width]
                    means += [region.mean(3).flatten(1), region.mean(2).flatten(1)]
        return torch.cat(means, 1)

    return (compute_embedding(teacher) - compute_embedding(student)).norm(dim=1).mean()


def pseudo_label_loss(
    logits: Tensor, teacher: Tensor, labels: Tensor, thresholds: Tensor
) -> Tensor:
    """The weighted cross-entropy on full-size logits."""
    num_old, q = teacher.shape[1], teacher.softmax(1)
    scale = num_old * math.log(num_old) * math.log(logits.shape[1])
    uncertainty, prediction = -(q * (q + 1e-8).log()).sum(1) / scale, q.max(1).indices
    unknown = labels < num_old
    accepted = unknown & (uncertainty < thresholds[prediction])
    labels = torch.where(accepted, prediction, labels.masked_fill(unknown, 255))
    factor = accepted.sum((1, 2)) / (unknown.sum((1, 2)) + 1e-6)
    entropies = F.cross_entropy(logits, labels, ignore_index=255, reduction='none')
    return (factor[:, None, None] * entropies).mean()


class Step:
    """One iteration of the published VOC recipe, on a ResNet with an ASPP head."""

    def __init__(self, student: Any, teacher: Any, half: bool) -> None:
        self.student, self.teacher, self.half = student.train(), teacher.eval(), half
        self.optimizer = torch.optim.SGD(student.parameters(), 1e-3, 0.9, 0, 1e-4, nesterov=True)
        self.scaler = torch.amp.GradScaler(enabled=half)

    def __call__(self, images: Tensor, labels: Tensor, thresholds: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.float16, self.half):
            with torch.no_grad():
                *old_features, old = self._extract_features(self.teacher, images)
            *features, logits = self._extract_features(self.student, images)
            total, num_old = logits.shape[1], old.shape[1]
            background = logits[:, :1] + logits[:, num_old:].sum(1, keepdim=True)
            folded = torch.cat([background, logits[:, 1:num_old]], 1)
            pod = 1e-2 * sum(map(local_pod, features, old_features)) + 5e-4 * local_pod(folded, old)
            full = (upsample(x, labels.shape[1:]) for x in (logits, old))
            loss = pseudo_label_loss(*full, labels, thresholds)
            loss = loss + math.sqrt(total / (total - num_old)) * pod / 6
        return step_optimizer(loss, self.optimizer, self.scaler)

    @staticmethod
    def _extract_features(model: Any, images: Tensor) -> list[Tensor]:
        inputs, handles = {}, []
        for name in model.backbone.res_layers:
            relu = getattr(model.backbone, name)[-1].relu
            relu.inplace = False
            handles.append(relu.register_forward_pre_hook(lambda m, x: inputs.update({m: x[0]})))
        features = model.decode_head._forward_feature(model.backbone(images))
        for handle in handles:
            handle.remove()
        return [
            x.float() for x in (*inputs.values(), features, model.decode_head.conv_seg(features))
        ]
