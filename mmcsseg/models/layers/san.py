"""Self-adaptive normalization (Bahmani et al., TMLR 2023)."""

from typing import Any

import mmengine.registry
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...compat import BATCH_NORMS
from ...ops import self_adaptive_norm
from ...utils.errors import InputError
from ..utils.module_replacement import replace_module
from .rc_conv import RCConv


# mmcv looks norms up in the default scope, which is mmengine's until a runner sets it.
@mmengine.registry.MODELS.register_module()
@MODELS.register_module()
class SaN(nn.BatchNorm2d):
    """BatchNorm that, in eval mode, mixes each image's statistics into the running statistics.

    In training it is plain BatchNorm, and it has BatchNorm's state-dict keys.

    Args:
        num_features: The number of channels.
        *args: As for ``nn.BatchNorm2d``.
        alpha: The weight of the image's statistics: 0 is BatchNorm, and 1 is instance normalization.
        **kwargs: As for ``nn.BatchNorm2d``.
    """

    def __init__(self, num_features: int, *args: Any, alpha: float = 0.1, **kwargs: Any) -> None:
        super().__init__(num_features, *args, **kwargs)
        self.alpha = check_alpha(alpha)
        if not self.track_running_stats:
            raise InputError('SaN needs running statistics: remove track_running_stats=False.')

    def forward(self, x: Tensor) -> Tensor:
        # One value per channel, as after global pooling, has no statistics to train on.
        if self.training and x.numel() > x.shape[1]:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None
        return self_adaptive_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.alpha, self.eps
        )

    def extra_repr(self) -> str:
        return f'{super().extra_repr()}, alpha={self.alpha}'


class _SaNAndActivation(SaN):
    """Replaces timm's ``BatchNormAct2d``."""

    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.act(super().forward(x))


def check_alpha(alpha: Any) -> float:
    """Return ``alpha`` as a float; raise ``InputError`` unless it is a number from 0 to 1."""
    if not (isinstance(alpha, int | float) and 0 <= alpha <= 1):
        raise InputError(f'alpha must be from 0 to 1, not {alpha!r}.')
    return float(alpha)


def find_adaptable_norms(model: nn.Module) -> dict[str, Any]:
    """Return the batch norms that SaN can replace, by name.

    Those in an ``RCConv`` are excluded, since its frozen branch has no norm and could not adapt.
    """
    prefixes = tuple(f'{name}.' for name, m in model.named_modules() if isinstance(m, RCConv))
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if (isinstance(module, SaN) or type(module) in BATCH_NORMS or _is_timm_norm(module))
        and module.track_running_stats
        and not name.startswith(prefixes)
    }


def use_san(model: nn.Module, alpha: float = 0.1) -> nn.Module:
    """Replace a model's BatchNorm and SyncBN layers with :class:`SaN`, in place.

    Args:
        model: A model with at least one such layer. Its state dict stays the same.
        alpha: See :class:`SaN`.

    Returns:
        ``model``.
    """
    norms = find_adaptable_norms(model)
    if not norms:
        raise InputError(
            'The model has no BatchNorm, so SaN has nothing to act on. The levels views and full '
            'work without it.'
        )
    for name, norm in norms.items():
        cls = _SaNAndActivation if hasattr(norm, 'act') else SaN
        san = cls(norm.num_features, norm.eps, norm.momentum, norm.affine, alpha=alpha)
        if cls is _SaNAndActivation:
            san.act = norm.act
        for key in ('weight', 'bias', 'running_mean', 'running_var', 'num_batches_tracked'):
            setattr(san, key, getattr(norm, key))
        replace_module(model, name, san.train(norm.training))
    return model


def _is_timm_norm(module: nn.Module) -> bool:
    return type(module).__name__ in ('BatchNormAct2d', 'SyncBatchNormAct')
