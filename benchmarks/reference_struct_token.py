"""A direct implementation of the StructToken head: NCHW, with a copy around every norm.

Its weights have the released names, so the tests also use it in place of a released checkpoint.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LayerNorm2d(nn.LayerNorm):
    """Over the channels of each pixel."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(2).transpose(1, 2).contiguous()
        return super().forward(rows).transpose(1, 2).reshape(x.shape).contiguous()


def build_conv_stack(names: str, width: int, ratio: int, eps: float) -> nn.Sequential:
    """Pointwise, grouped 3x3 and pointwise convolutions under these names."""
    hidden, (first, second, third) = ratio * width, names.split()
    return nn.Sequential(OrderedDict({
        first: nn.Conv2d(width, hidden, 1), 'norm1': LayerNorm2d(hidden, eps), 'act1': nn.GELU(),
        second: nn.Conv2d(hidden, hidden, 3, padding=1, groups=width), 'norm2': LayerNorm2d(hidden, eps),
        'act2': nn.GELU(), third: nn.Conv2d(hidden, width, 1), 'norm3': LayerNorm2d(width, eps),
    }))  # fmt: skip


def build_projections(**widths: int) -> nn.ModuleDict:
    """One projection for each name."""
    return nn.ModuleDict(
        {k: build_conv_stack('conv1 conv2 conv3', v, 1, 1e-6) for k, v in widths.items()}
    )


class Block(nn.Module):
    """One block of any variant, without drop-path."""

    def __init__(self, variant: str, classes: int, channels: int, is_last: bool) -> None:
        super().__init__()
        self.variant = variant
        a, b = (classes, channels) if variant == 'cse' else (classes + channels,) * 2
        if variant == 'pwe':
            self.attn = build_projections(query_map=a, out_project=a)
            self.attn['attn_pw_conv'] = nn.Conv2d(a, a, 1)
        else:
            self.cross_attn = build_projections(query_map=a, key_map=b, value_map=b, out_project=a)
        self.ffn1 = build_conv_stack('pwconv1 dwconv pwconv2', a, 4, 1e-5)
        has_second = variant == 'cse' and not is_last
        self.ffn2 = build_conv_stack('pwconv1 dwconv pwconv2', b, 4, 1e-5) if has_second else None

    def forward(self, tokens: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x, y = (
            (tokens, features) if self.variant == 'cse' else (torch.cat([tokens, features], 1),) * 2
        )
        if self.variant == 'pwe':
            x = x + self.attn.out_project(self.attn.attn_pw_conv(self.attn.query_map(x)))
        else:
            attention = self.cross_attn
            q, k, v = (
                m.flatten(2)
                for m in (attention.query_map(x), attention.key_map(y), attention.value_map(y))
            )
            x = x + attention.out_project(
                (((q @ k.mT) / q.shape[2] ** 0.5).softmax(2) @ v).view(x.shape)
            )
        x = F.gelu(x + self.ffn1(x))
        if self.variant != 'cse':
            return x[:, : tokens.shape[1]], x[:, tokens.shape[1] :]
        return x, features if self.ffn2 is None else F.gelu(features + self.ffn2(features))


class Head(nn.Module):
    """Four blocks, for features of the tokens' size."""

    def __init__(self, variant: str, classes: int, channels: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.kernels = nn.Parameter(0.02 * torch.randn(1, classes, *size))
        self.dec_proj = nn.Conv2d(channels, channels, 1)
        self.layers = nn.ModuleList(Block(variant, classes, channels, i == 3) for i in range(4))
        self.residual_block = nn.Sequential(OrderedDict(
            norm1=LayerNorm2d(classes, 1e-6), act1=nn.GELU(), conv1=nn.Conv2d(classes, classes, 3, padding=1),
            norm2=LayerNorm2d(classes, 1e-6), act2=nn.GELU(), conv2=nn.Conv2d(classes, classes, 3, padding=1),
        ))  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        tokens, features = self.kernels.expand(len(x), -1, -1, -1), self.dec_proj(x)
        for block in self.layers:
            tokens, features = block(tokens, features)
        return tokens + self.residual_block(tokens)
