"""Selecting the parameters that adaptation updates."""

from typing import Any

from mmseg.models import HRNet, ResNet
from torch import nn

from ..models.utils.module_replacement import match_modules
from ..utils.errors import InputError
from .settings import Adaptation

_EARLY_LAYERS = {
    ResNet: ('conv1', 'norm1', 'stem', 'layer1', 'layer2'),
    HRNet: ('conv1', 'norm1', 'transition1', 'transition2', 'stage2', 'stage3'),
}


def select_adapted_parameters(model: Any, settings: Adaptation) -> list[nn.Parameter]:
    """Return the parameters under ``settings.adapted``, or all, without those under ``settings.frozen``."""

    def find_modules(setting: str) -> list[nn.Module]:
        return [
            model.get_submodule(name)
            for pattern in getattr(settings, setting) or ()
            for name in match_modules(model, pattern, f'adaptation.{setting}')
        ]

    is_default = settings.frozen is None and settings.adapted is None
    frozen = nn.ModuleList(
        _get_early_layers(model.backbone) if is_default else find_modules('frozen')
    )
    adapted = model if settings.adapted is None else nn.ModuleList(find_modules('adapted'))
    frozen_parameters = set(frozen.parameters())
    selected = [
        parameter for parameter in adapted.parameters() if parameter not in frozen_parameters
    ]
    if not selected:
        raise InputError('adaptation.frozen and adaptation.adapted leave no weight to update.')
    return selected


def _get_early_layers(backbone: nn.Module) -> list[nn.Module]:
    """Return the layers that the paper freezes in ResNet and HRNet; any other backbone as a whole."""
    for family, names in _EARLY_LAYERS.items():
        if isinstance(backbone, family):
            return [getattr(backbone, name) for name in names if hasattr(backbone, name)]
    return [backbone]
