"""The config inside a checkpoint, made safe to build from.

A registry resolves an unknown name by importing it, and several settings name files or URLs that
get unpickled. A checkpoint may come from anyone, so its config is used only through here.
"""

import copy
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mmseg.registry
from mmengine.config import ConfigDict
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS, TRANSFORMS

from ..datasets.metainfo import get_leaf_configs
from ..models.utils.feature_extractor import BEFORE_ACTIVATION
from ..utils.errors import InputError
from ..utils.validation import convert_errors
from .format import Checkpoint
from .safe_components import (
    SAFE_TRANSFORMS,
    UNSAFE_COMPONENTS,
    find_registered,
    format_unregistered,
    restrict_registries,
)

_REGISTRIES = ('TRANSFORMS', 'MODELS', 'OPTIMIZERS', 'OPTIM_WRAPPERS', 'OPTIM_WRAPPER_CONSTRUCTORS')
_STACK_PACKAGES = ('mmseg', 'mmcv', 'mmengine')
# These options only affect initialization or training, and are the ones that read files.
_TRAINING_OPTIONS = (
    'init_cfg',
    'checkpoint_path',
    'pretrained_cfg',
    'pretrained_cfg_overlay',
    'loss_decode',
    'class_weight',
    'sampler',
    'backend_args',
    'file_client_args',
)
_TYPE_KEYS = ('type', 'constructor')
_FILE_KEY = re.compile(r'(^|_)(path|file|filename|dir|directory|root|url|checkpoint|ckpt)s?$')
# `{{` begins a substitution when mmengine reads an exported config.
_FILE_VALUE = re.compile(r'[/\\:]|\{\{|(^|\.)pickle$|\.(pkl|pth?|npy)$')
_MODEL_ATTRIBUTES = ('backbone', 'neck', 'decode_head', 'auxiliary_head')
# mmseg predicts with the top-level pipeline, but trains and evaluates with the dataset's.
_PIPELINE_LOADERS = {
    'train_pipeline': ('train_dataloader',),
    'test_pipeline': ('test_dataloader', 'val_dataloader'),
}


def extract_config_entries(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Return the entries ``keys`` of ``config``, resolving the shared preprocessor and the pipelines."""

    def get_entry(key: str) -> Any:
        if key == 'model':
            # mmengine hands a top-level preprocessor to a model that has none.
            shared = {name: config[name] for name in ['data_preprocessor'] if config.get(name)}
            return {**shared, **config['model']}
        loader = next(filter(None, map(config.get, _PIPELINE_LOADERS.get(key, ()))), None)
        pipeline = loader and get_leaf_configs(loader['dataset'])[0].get('pipeline')
        return pipeline or config.get(key)

    return {key: get_entry(key) for key in keys}


def strip_training_options(value: Any) -> Any:
    """Return part of a config without the options that only affect initialization or training."""
    if isinstance(value, list | tuple):
        return type(value)(map(strip_training_options, value))
    if not isinstance(value, dict):
        return value
    kept = {
        key: strip_training_options(item)
        for key, item in value.items()
        if key not in _TRAINING_OPTIONS
    }
    if isinstance(kept.get('weights'), str):  # A file, unlike the coefficients of RGB2Gray.
        del kept['weights']
    # As a flag, `pretrained` may default to a download, as in mmseg's wrapper of timm.
    if isinstance(kept.pop('pretrained', None), bool) or kept.get('type') == 'TIMMBackbone':
        kept['pretrained'] = False
    return kept


def sanitize_config(checkpoint: Checkpoint, path: str | Path, *keys: str) -> dict[str, Any]:
    """Return entries of a checkpoint's config that are safe to build from, and to export.

    Args:
        checkpoint: The checkpoint, whose config is untrusted.
        path: Its file, for error messages.
        keys: The entries to return, as for :func:`extract_config_entries`.

    Returns:
        Plain data that resolves only to registered components, and names no file.

    Raises:
        InputError: If an entry is unsafe or cannot be built.
    """
    init_default_scope('mmseg')
    with convert_errors(f'The checkpoint {path} has a damaged config'):
        try:
            entries = extract_config_entries(checkpoint.config, *keys)
            entries = _sanitize(strip_training_options(entries))
            _check_lookups(entries)
        except InputError as error:
            raise InputError(f'The config in the checkpoint {path} is rejected. {error}') from error
    return entries


def _sanitize(value: Any, key: str = '', is_user_argument: bool = False) -> Any:
    """Return ``value``, which is stored under ``key``, without scopes; raise if it is unsafe."""
    if key == 'clip_grad' and isinstance(value, dict) and value.get('type') in ('norm', 'value'):
        _sanitize(
            [item for name, item in value.items() if name != 'type']
        )  # It names no component.
    elif key in _TYPE_KEYS:
        _get_package(value)
    elif isinstance(value, dict):
        if 'type' in value:
            package = _get_package(value['type'])
            if package in _STACK_PACKAGES and 'resize_type' in value:  # It receives the arguments.
                package = _get_package(value['resize_type'])
            is_user_argument = package not in (*_STACK_PACKAGES, 'mmcsseg', 'torch')
            if package in _STACK_PACKAGES and value['type'] in SAFE_TRANSFORMS:
                _check_arguments(value)
        for name in value:
            if type(name) not in (str, int) or not re.fullmatch(r'-?[\w.]+', str(name)):
                raise InputError(f'The key {name!r} is not an identifier or an integer.')
        return {
            k: _sanitize(v, str(k), is_user_argument) for k, v in value.items() if k != '_scope_'
        }
    elif isinstance(value, list | tuple):
        return type(value)(_sanitize(item, key, is_user_argument) for item in value)
    elif isinstance(value, str):
        is_file_key = value and _FILE_KEY.search(key)
        if is_file_key or _FILE_VALUE.search(value.removesuffix(BEFORE_ACTIVATION)):
            raise InputError(f'{key}={value!r} may point to a file or URL, which is not opened.')
        # A user's component may defer a registry lookup until it is called.
        if is_user_argument and _is_import_path(value):
            raise InputError(f'{key}={value!r} names an importable object, which is not called.')
    elif not isinstance(value, int | float | None):
        raise InputError(f'{key} is a {type(value).__name__}, not plain data.')
    return value


def _get_package(type_name: Any) -> str:
    """Return the package that defines a registered type; raise if the type is not allowed."""
    for registry in (getattr(mmseg.registry, name) for name in _REGISTRIES):
        if component := find_registered(registry, type_name):
            package = component.__module__.partition('.')[0]
            is_unsafe = type_name in UNSAFE_COMPONENTS or (
                registry is TRANSFORMS and type_name not in SAFE_TRANSFORMS
            )
            if package in _STACK_PACKAGES and is_unsafe:
                raise InputError(
                    f'It needs {type_name!r}, which is not known to be safe: name a config of your '
                    'own with --config.'
                )
            return package
    raise InputError(format_unregistered(type_name))


def _check_arguments(transform: dict[str, Any]) -> None:
    valid_keys = ('type', '_scope_', *SAFE_TRANSFORMS[transform['type']].split())
    for key, value in transform.items():
        if key not in valid_keys:
            raise InputError(f'{key}={value!r} is not a known argument of {transform["type"]}.')


def _is_import_path(value: str) -> bool:
    # find_spec imports nothing for a top-level name.
    match = re.fullmatch(r'(\w+)(\.\w+)+', value.strip())
    return bool(match and match[1] not in _MODEL_ATTRIBUTES and find_spec(match[1]))


def _check_lookups(entries: dict[str, Any]) -> None:
    """Build the components once with restricted registries: any argument may name a type.

    Later builds from the same entries, also from an exported config, then resolve the same names.
    """
    entries = ConfigDict(copy.deepcopy(entries))
    with restrict_registries():
        for module in (entries.get('model'), *(entries.get('method') or {}).values()):
            if module is not None:
                MODELS.build(module)
        for key in _PIPELINE_LOADERS:
            for transform in entries.get(key) or ():
                # The stack's loaders make no lookup, and some need an optional package.
                is_stack_type = _get_package(transform['type']) in _STACK_PACKAGES
                if not (is_stack_type and transform['type'].startswith('Load')):
                    TRANSFORMS.build(transform)
