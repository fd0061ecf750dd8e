"""The configs of ``learn``: a closed-form fit on a frozen backbone, or gradient training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..compat import strip_scopes
from ..models import TimmFeatures
from ..models.utils.classifiers import get_growable_type
from ..utils.config_loading import load_config
from ..utils.errors import InputError

DEFAULT_SIZE = 378
_MIN_SIZE, _MAX_SIZE = 32, 1024
_MAX_BATCH_SIZE = 8


def build_closed_form_config(
    backbone: str | None, weights: str | Path | None, size: int | None
) -> dict[str, Any]:
    """Return the config for ridge regression on a frozen timm backbone; see :func:`learn`."""
    size = DEFAULT_SIZE if size is None else size
    if size not in range(_MIN_SIZE, _MAX_SIZE + 1):
        raise InputError(f'--size must be from {_MIN_SIZE} to {_MAX_SIZE} pixels, not {size}.')
    model = _load_builtin_config('models/dinov2_small.py')['model']
    backbone = backbone or model['backbone']['model_name']
    model['backbone'].update(model_name=backbone, weights=weights and str(weights))
    with torch.device('meta'):
        features = TimmFeatures(backbone)
    model['decode_head']['in_channels'] = features.channels
    for key in ('mean', 'std'):
        model['data_preprocessor'][key] = [255 * v for v in features.network.pretrained_cfg[key]]
    resize = [{'type': 'Resize', 'scale': (min(4 * size, 2048), size), 'keep_ratio': True}]
    return {
        'model': model,
        'method': _load_builtin_config('methods/closed_form.py')['method'],
        'optim_wrapper': {'type': 'AmpOptimWrapper'},
        'train_pipeline': resize,
        'test_pipeline': resize,
    }


def is_closed_form(config: Mapping[str, Any]) -> bool:
    """Return whether the method of ``config`` is the closed-form fit."""
    return _has_part(config, 'ClosedForm')


def build_gradient_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``config`` with the recommended method, or its variant for a pretrained mmseg model."""
    has_covariance = _has_part(config, 'OrthogonalUpdates')
    return _apply_method(config, 'recommended' if has_covariance else 'recommended_stock')


def _apply_method(config: Mapping[str, Any], method: str) -> dict[str, Any]:
    """Return ``config`` with the built-in ``method``, keeping its pipelines and optimizer."""
    model: dict[str, Any] = {**config['model'], 'auxiliary_head': None}
    # Class weights, samplers and other losses were chosen for the old classes and the old data.
    excluded = ('loss_decode', 'sampler')
    model['decode_head'] = {k: v for k, v in model['decode_head'].items() if k not in excluded}
    method_config = _load_builtin_config(f'methods/{method}.py')
    for name in method_config['method'].keys() & {'replay', 'updates'}:
        method_config['method'][name]['rereads'] = False  # The old steps' images are not available.
    if not get_growable_type(model['decode_head']).has_linear_classifier:
        method_config['method'].pop('replay', None)
    return {
        **config,
        'model': model,
        'method': method_config['method'],
        'later_steps': method_config['later_steps'],
        'optim_wrapper': config['optim_wrapper']
        or _load_builtin_config('schedules/mini.py')['optim_wrapper'],
        'train_pipeline': config['train_pipeline'] or config['test_pipeline'],
    }


def build_required_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return ``config`` with the method that its model type requires; None if it requires none.

    A ``config`` that already uses that method keeps its options for it.
    """
    method = get_growable_type(config['model']).required_method
    if method is None:
        return None
    required = _apply_method(config, method)
    uses_method = _has_part(config, next(iter(required['method'].values()))['type'])
    return {**required, 'method': config['method']} if uses_method else required


def select_batch_size(config: Mapping[str, Any]) -> int:
    """Return the batch size of ``config``, which is known to fit in memory, clamped to 2..8."""
    size = (config.get('train_dataloader') or {}).get('batch_size')
    return min(max(2, size), _MAX_BATCH_SIZE) if isinstance(size, int) else 4


def _has_part(config: Mapping[str, Any], type_name: str) -> bool:
    return any((part or {}).get('type') == type_name for part in (config['method'] or {}).values())


def _load_builtin_config(name: str) -> dict[str, Any]:
    return strip_scopes(load_config(f'mmcsseg::_base_/{name}'))
