"""RCIL's representation compensation block (Zhang et al., CVPR 2022)."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from mmcv.cnn import build_norm_layer
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...compat import BATCH_NORMS
from ...ops.conv_bn_fusion import create_conv_like, fold_norm, get_conv_geometry, unfold_norm
from ...utils.errors import InputError

_SINGLE_BRANCH_PROBABILITY = 0.33


class _Branch(nn.Sequential):
    conv: nn.Conv2d
    norm: _BatchNorm

    def __init__(self, conv: nn.Conv2d, norm: _BatchNorm) -> None:
        super().__init__(OrderedDict(conv=conv, norm=norm))


@MODELS.register_module()
class RCConv(nn.Module):
    """Two parallel conv + norm branches, mixed per channel: ``η * a(x) + (1 - η) * b(x)``.

    There is no activation. After :meth:`consolidate`, ``a`` is a frozen convolution without a norm.

    Args:
        in_channels: As for ``nn.Conv2d``.
        out_channels: As for ``nn.Conv2d``.
        kernel_size: As for ``nn.Conv2d``.
        stride: As for ``nn.Conv2d``.
        padding: As for ``nn.Conv2d``.
        dilation: As for ``nn.Conv2d``.
        groups: As for ``nn.Conv2d``.
        bias: As for ``nn.Conv2d``.
        padding_mode: As for ``nn.Conv2d``.
        norm_cfg: ``BN`` (the default) or ``SyncBN``.
        drop_path: In training, sample η from 0, 1/2 and 1 per channel and call. Otherwise η is 1/2.
    """

    a: _Branch | nn.Conv2d
    b: _Branch

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: Any = 'zeros',
        norm_cfg: dict | None = None,
        drop_path: bool = True,
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        geometry = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        for name in 'ab':
            conv = nn.Conv2d(*geometry, bias, padding_mode)
            _, norm = build_norm_layer(norm_cfg or {'type': 'BN'}, out_channels)
            check_norm(norm, 'norm_cfg')
            setattr(self, name, _Branch(conv, norm))
        self.reset_parameters()

    @classmethod
    def from_pair(cls, conv: nn.Conv2d, norm: _BatchNorm, drop_path: bool = True) -> 'RCConv':
        """Create a block that equals ``norm(conv(x))``, with a copy of the pair as each branch."""
        with torch.device('meta'):
            block = cls(**get_conv_geometry(conv), drop_path=drop_path)
        block.a, block.b = (copy.deepcopy(_Branch(conv, norm)) for _ in 'ab')
        return block.train(conv.training)

    def reset_parameters(self) -> None:
        """Reinitialize each trainable branch independently."""
        for branch in (self.a, self.b):
            if isinstance(branch, _Branch):
                nn.init.xavier_normal_(branch.conv.weight)
                branch.norm.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        eta = self._sample_eta()
        if not self.b.norm.training:
            # With running statistics the block is linear, so one convolution is enough.
            return self.b.conv._conv_forward(x, *self._merge_branches(eta))
        a, b = self.a(x), self.b(x)
        return torch.lerp(b, a.to(b.dtype), eta.to(b.dtype).view(-1, 1, 1))

    @torch.no_grad()
    def fold(self) -> nn.Conv2d:
        """Return the single convolution that equals this block in eval mode."""
        return create_conv_like(self.b.conv, *self._merge_branches(self._get_mean_eta()))

    def fold_to_pair(self, moments: Tensor | None = None) -> tuple[nn.Conv2d, _BatchNorm]:
        """Return a conv and a norm that equal this block, shaped like the pair that it replaced.

        Args:
            moments: (2, C) mean and variance of the block's output, for the running statistics.
        """
        merged, pair = self.fold(), copy.deepcopy(self.b)
        assert merged.bias is not None
        unfold_norm(merged.weight, merged.bias, pair.conv, pair.norm, moments)
        return pair.conv, pair.norm

    def consolidate(self, keep_function: bool = False) -> None:
        """Freeze the merged block as branch ``a`` at a step transition; ``b`` stays trainable.

        Args:
            keep_function: Also reset ``b`` to the merged block, so that the output is unchanged.
                Otherwise, as published, the output becomes ``a / 4 + 3 * b / 4`` of the old branches.
        """
        merged = self.fold().requires_grad_(False)
        if keep_function:
            assert merged.bias is not None
            unfold_norm(merged.weight, merged.bias, self.b.conv, self.b.norm)
        self.a = merged

    @torch.no_grad()
    def shrink_update(self, fraction: float) -> None:
        """Scale the merged block's change since :meth:`consolidate` by ``fraction``."""
        merged = self._merge_branches(self._get_mean_eta())
        for frozen, target in zip(self.a.parameters(), merged, strict=True):
            frozen.lerp_(target, -2 * (1 - fraction))

    def _get_mean_eta(self) -> Tensor:
        return self.b.conv.weight.new_full((self.b.conv.out_channels,), 0.5)

    def _sample_eta(self) -> Tensor:
        eta = self._get_mean_eta()
        if not (self.training and self.drop_path):
            return eta
        uniform, probability = torch.rand_like(eta), _SINGLE_BRANCH_PROBABILITY
        return torch.where(uniform < 2 * probability, uniform < probability, eta)

    def _merge_branches(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = fold_norm(self.b.conv, self.b.norm)
        if isinstance(self.a, _Branch):
            a_weight, a_bias = fold_norm(self.a.conv, self.a.norm)
        else:
            assert self.a.bias is not None
            a_weight, a_bias = self.a.weight, self.a.bias
        return weight.lerp(a_weight, eta.view(-1, 1, 1, 1)), bias.lerp(a_bias, eta)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        # The saved block may be consolidated while this one is not, or vice versa.
        if f'{prefix}a.weight' in state_dict and isinstance(self.a, _Branch):
            self.consolidate()
        elif f'{prefix}a.conv.weight' in state_dict and not isinstance(self.a, _Branch):
            self.a = copy.deepcopy(self.b)
        super()._load_from_state_dict(state_dict, prefix, *args)


def is_plain_batch_norm(norm: nn.Module) -> bool:
    """Return whether ``norm`` is only a per-channel affine map in eval mode."""
    return type(norm) in BATCH_NORMS and bool(norm.affine and norm.track_running_stats)


def check_norm(norm: nn.Module, source: str) -> None:
    """Raise ``InputError``, naming ``source``, if ``norm`` cannot be folded into a convolution."""
    if not is_plain_batch_norm(norm):
        raise InputError(
            f'RC blocks need BN or SyncBN with weights and running statistics, but {source} has '
            f'{type(norm).__name__}: leave it out, or set method.rc_blocks=None.'
        )
