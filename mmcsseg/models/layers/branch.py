"""A trainable copy of a segmentor's last modules, which reads the trunk's outputs from a cache."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.score_fusion import normalize_and_scale
from ..utils.output_cache import OutputCache, find_outermost_modules

_SUBMODULES = ('backbone', 'neck', 'decode_head')
_INITIAL_MARGIN = -3.0


class _CachedModule(nn.Module):
    def __init__(self, cache: OutputCache, name: str) -> None:
        super().__init__()
        self.cache, self.name = cache, name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.cache.get_next_output(self.name)


class Branch(nn.Module):
    """Runs the base model's code on copies of the modules that are not cached.

    Args:
        base: The ``EncoderDecoder`` to copy.
        cache: Holds the outputs of the trunk, which is shared with ``base``.
        num_outputs: 1 for the first output, which means none of its classes, plus one per class.
        step: The step that trains the branch.
        cosine: Use a cosine classifier without a bias, as the paper does.
    """

    step: Tensor
    backbone: nn.Module
    neck: nn.Module | None
    decode_head: Any

    def __init__(
        self, base: Any, cache: OutputCache, num_outputs: int, step: int, cosine: bool
    ) -> None:
        super().__init__()
        base_classifier = base.decode_head.conv_seg
        replacements: dict[int, Any] = {
            id(base.get_submodule(name)): _CachedModule(cache, name) for name in cache.names
        }
        replacements[id(base_classifier)] = nn.Identity()
        for name in _SUBMODULES:
            setattr(self, name, copy.deepcopy(getattr(base, name, None), replacements))
        self.classifier = nn.Conv2d(base_classifier.in_channels, num_outputs, 1, bias=not cosine)
        if self.classifier.bias is not None:  # A new branch predicts none of its classes.
            nn.init.zeros_(self.classifier.weight)
            nn.init.constant_(self.classifier.bias, _INITIAL_MARGIN).data[0] = 0
        self.register_buffer('step', torch.tensor(step))
        self.to(base_classifier.weight)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, num_outputs, h, w) logits and the classifier's (B, C, h, w) input."""
        stages = self.backbone(images)
        features = self.decode_head(stages if self.neck is None else self.neck(stages))
        if self.classifier.bias is not None:
            return self.classifier(features), features
        weight = normalize_and_scale(self.classifier.weight, 1)
        return F.conv2d(normalize_and_scale(features, 1), weight), features


@contextmanager
def call_before_module(cut: nn.Module, callback: Callable[[], None]) -> Iterator[None]:
    """Call ``callback`` before each forward pass of ``cut`` or of one of its submodules."""
    with ExitStack() as hooks:
        for module in cut.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: callback()))
        yield


def find_trunk(
    model: nn.Module, cut: nn.Module, forward: Callable[[Tensor], Any]
) -> list[str] | None:
    """Return the names of the modules that finish before ``cut`` starts; None if it never runs."""
    reached: list[bool] = []
    with call_before_module(cut, lambda: reached.append(True)):
        names = find_outermost_modules(model, lambda _: not reached, forward)
    return names if reached else None
