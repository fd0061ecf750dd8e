"""A direct implementation of self-adaptation: the baseline, and the tests' reference."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmcsseg.models.utils.module_replacement import replace_module


class SaN(nn.BatchNorm2d):
    """An unfused SaN, which reads its input four times."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return super().forward(x)
        shape = (1, -1, 1, 1)
        mean = 0.9 * self.running_mean.view(shape) + 0.1 * x.mean((0, 2, 3), True)
        variance = 0.9 * self.running_var.view(shape) + 0.1 * x.var((0, 2, 3), False, True)
        normalized = (x - mean) / (variance + self.eps).sqrt()
        return normalized * self.weight.view(shape) + self.bias.view(shape)


class Procedure:
    """Reload from disk, fuse the views on the host, and make ten full passes, on a ResNet."""

    def __init__(self, model: Any, path: Path, half: torch.dtype | None = None) -> None:
        self.model, self.path, self.half = copy.deepcopy(model), path, half
        torch.save(model.state_dict(), path)
        for name, module in list(self.model.named_modules()):
            if isinstance(module, _BatchNorm):
                replace_module(self.model, name, SaN(module.num_features).to(module.weight))
        for name in ('conv1', 'bn1', 'layer1', 'layer2'):
            getattr(self.model.backbone, name).requires_grad_(False)

    def __call__(self, image: Tensor) -> Tensor:
        self.model.load_state_dict(torch.load(self.path))
        self.model.eval()
        labels = self._compute_pseudo_labels(image)
        optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], 0.05)
        self.model.backbone.train()
        for _ in range(10):
            optimizer.zero_grad()
            loss = F.cross_entropy(
                self._compute_logits(image), labels.to(image.device), ignore_index=255
            )
            loss.backward()
            optimizer.step()
            loss.item()
        self.model.eval()
        with torch.no_grad():
            return self._compute_logits(image)

    @torch.no_grad()
    def _compute_pseudo_labels(self, image: Tensor) -> Tensor:
        size, preprocessor = image.shape[2:], self.model.data_preprocessor
        luma = image.new_tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
        stack = torch.empty(6, self.model.num_classes, *size, dtype=image.dtype)
        for index, scale in enumerate((0.25, 0.5, 0.75)):
            view_size = [int(scale * side) for side in size]
            resized = F.interpolate(image, view_size, mode='bilinear', antialias=True)
            gray = ((resized * preprocessor.std + preprocessor.mean) * luma).sum(1, keepdim=True)
            mirrored = ((gray - preprocessor.mean) / preprocessor.std).flip(3)
            views = (
                self._compute_logits(resized).softmax(1),
                self._compute_logits(mirrored).softmax(1).flip(3),
            )
            for offset, probabilities in enumerate(views):
                full = F.interpolate(probabilities, size, mode='bilinear', align_corners=True)
                stack[2 * index + offset] = full[0].cpu()
        fused = stack.mean(0)
        confidence, labels = fused.max(0)
        return labels.masked_fill(confidence <= 0.7 * fused.amax((1, 2))[labels], 255)[None]

    def _compute_logits(self, image: Tensor) -> Tensor:
        with torch.autocast(image.device.type, self.half, self.half is not None):
            logits = self.model(image).to(image.dtype)
        align_corners = self.model.align_corners
        return F.interpolate(logits, image.shape[2:], mode='bilinear', align_corners=align_corners)
