"""The layers of StructToken (Lin et al., https://arxiv.org/abs/2203.12612).

Tensors are (B, h, w, C) throughout, so a norm needs no copy and a 1x1 convolution is a linear layer.
"""

from functools import partial

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks import DropPath
from torch import Tensor, nn


class ChannelsLastLayerNorm(nn.LayerNorm):
    """A layer norm that returns its input's dtype, where autocast would return float32."""

    def forward(self, x: Tensor) -> Tensor:
        # The CPU's half-precision kernel accumulates the weight and bias gradients in half precision.
        dtype = self.weight.dtype if x.is_cpu and torch.is_grad_enabled() else x.dtype
        with torch.autocast(x.device.type, enabled=False):
            weight, bias = self.weight.to(dtype), self.bias.to(dtype)
            y = F.layer_norm(x.to(dtype), self.normalized_shape, weight, bias, self.eps)
        return y.to(x.dtype)


class ChannelsLastConv2d(nn.Conv2d):
    """A 3x3 convolution that keeps its input's shape."""

    def __init__(self, channels: int, groups: int = 1) -> None:
        super().__init__(channels, channels, 3, padding=1, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Projection(nn.Module):
    """Three layers, each with a norm: pointwise, 3x3 in one group per input channel, pointwise."""

    def __init__(self, channels: int, ratio: int = 1, eps: float = 1e-6) -> None:
        super().__init__()
        hidden = ratio * channels
        self.conv1, self.norm1 = nn.Linear(channels, hidden), ChannelsLastLayerNorm(hidden, eps)
        self.conv2 = ChannelsLastConv2d(hidden, groups=channels)
        self.norm2 = ChannelsLastLayerNorm(hidden, eps)
        self.conv3, self.norm3 = nn.Linear(hidden, channels), ChannelsLastLayerNorm(channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        x = F.gelu(self.norm1(self.conv1(x)))
        x = F.gelu(self.norm2(self.conv2(x)))
        return self.norm3(self.conv3(x))


class FeedForward(Projection):
    """A projection that is ``ratio`` times as wide, with GELU after its residual connection."""

    def __init__(self, channels: int, ratio: int, drop_path: float) -> None:
        super().__init__(channels, ratio, eps=1e-5)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x + self.drop_path(super().forward(x)))


class Attention(nn.Module):
    """Attention from the channels of ``x`` to those of ``y``; each channel's map is one token."""

    def __init__(self, channels: int, key_channels: int, drop_path: float) -> None:
        super().__init__()
        self.query, self.out = Projection(channels), Projection(channels)
        self.key, self.value = Projection(key_channels), Projection(key_channels)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        y = x if y is None else y
        query, key, value = (m.flatten(1, 2) for m in (self.query(x), self.key(y), self.value(y)))
        logits = (query * query.shape[1] ** -0.5).mT @ key
        weights = logits.softmax(2, torch.promote_types(logits.dtype, torch.float32))
        attended = (value @ weights.to(value.dtype).mT).unflatten(1, y.shape[1:3])
        return x + self.drop_path(self.out(attended))


class PointwiseMixing(nn.Module):
    """Replaces attention with a learned matrix that mixes the channels."""

    def __init__(self, channels: int, drop_path: float) -> None:
        super().__init__()
        self.query, self.out = Projection(channels), Projection(channels)
        self.weights = nn.Linear(channels, channels)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.drop_path(self.out(self.weights(self.query(x))))


class DecoderBlock(nn.Module):
    """Channel mixing and a feed-forward layer, on the tokens or on tokens and features concatenated."""

    def __init__(
        self, mixing: nn.Module, ffn: FeedForward, feature_ffn: FeedForward | None = None
    ) -> None:
        super().__init__()
        self.mixing, self.ffn, self.feature_ffn = mixing, ffn, feature_ffn

    def forward(self, x: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = self.ffn(self.mixing(x) if features is None else self.mixing(x, features))
        return x, features if self.feature_ffn is None else self.feature_ffn(features)


class FinalBlock(nn.Module):
    """A residual block from the tokens to the logits."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = ChannelsLastLayerNorm(channels, 1e-6), ChannelsLastConv2d(channels)
        self.norm2, self.conv2 = ChannelsLastLayerNorm(channels, 1e-6), ChannelsLastConv2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(F.gelu(self.norm2(self.conv1(F.gelu(self.norm1(x))))))


class TokenDecoder(nn.Module):
    """Maps (B, h, w, in_channels) features to (B, h, w, num_tokens) logits.

    ``StructTokenHead`` documents the other arguments.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        num_tokens: int,
        variant: str,
        token_size: tuple[int, int],
        num_blocks: int,
        mlp_ratio: int,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        self.is_joint = variant != 'cse'
        self.tokens = nn.Parameter(0.02 * torch.randn(1, num_tokens, *token_size))
        self.project = nn.Linear(in_channels, channels)
        width = num_tokens + channels if self.is_joint else num_tokens
        self.blocks = nn.ModuleList()
        for index in range(num_blocks):
            drop_path = drop_path_rate * index / max(1, num_blocks - 1)
            if variant == 'pwe':
                mixing: nn.Module = PointwiseMixing(width, drop_path)
            else:
                mixing = Attention(width, width if self.is_joint else channels, drop_path)
            updates_features = not self.is_joint and index < num_blocks - 1
            feature_ffn = FeedForward(channels, mlp_ratio, drop_path) if updates_features else None
            ffn = FeedForward(width, mlp_ratio, drop_path)
            self.blocks.append(DecoderBlock(mixing, ffn, feature_ffn))
        self.final = FinalBlock(num_tokens)
        for module in self.modules():
            if isinstance(module, nn.Linear | ChannelsLastConv2d):
                nn.init.kaiming_normal_(module.weight)
                nn.init.zeros_(module.bias)  # type: ignore[arg-type]

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.project(inputs)
        # Until they are combined with the image, the tokens have batch size 1.
        x = self._resize_tokens(features.shape[1:3]).permute(0, 2, 3, 1)
        if self.is_joint:
            x, features = torch.cat([x.expand(features.shape[0], -1, -1, -1), features], 3), None
        for block in self.blocks:
            x, features = block(x, features)
        return self.final(x[..., : self.tokens.shape[1]])

    def _resize_tokens(self, size: torch.Size) -> Tensor:
        rows, columns = self.tokens.shape[2:]
        resize = partial(F.interpolate, mode='bicubic', align_corners=bool(rows % 2 or columns % 2))
        if not (self.tokens.requires_grad and torch.is_grad_enabled()):
            return resize(self.tokens, size)
        if size == (rows, columns):
            return self.tokens
        # Matrix products, since on CUDA bicubic interpolation has no deterministic backward pass.
        row_matrix, column_matrix = (
            resize(self.tokens.new_ones(old).diag()[None, None], (new, old))[0, 0]
            for old, new in zip((rows, columns), size, strict=True)
        )
        with torch.autocast(self.tokens.device.type, enabled=False):
            return row_matrix @ self.tokens @ column_matrix.T
