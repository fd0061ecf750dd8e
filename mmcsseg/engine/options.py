"""Validation of a whole config, before any data is read or any file is written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import DefaultScope, Registry
from mmseg import registry as registries
from mmseg.registry import HOOKS, METRICS, MODELS, TRANSFORMS
from pydantic import Field
from torch.utils.data import DataLoader

from ..adaptation import Adaptation
from ..continual.method_builder import build_parts
from ..utils.errors import InputError
from ..utils.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    Pair,
    PositiveFloat,
    PositiveInt,
    convert_errors,
    get_annotations,
    validate_options,
    validate_value,
)
from .optimizers import StepSchedule
from .runner.evaluation_loop import EvaluationOptions

# Each schema maps keys to annotations or to nested schemas; `...` stands for all other keys.
_DATALOADER: dict[Any, Any] = {
    **dict.fromkeys((*get_annotations(DataLoader), 'num_batch_per_epoch'), Any),
    'dataset': {'pipeline': Sequence[Any] | None, ...: Any},
    'sampler': dict | None,
    'batch_sampler': dict | None,
    'batch_size': PositiveInt,
    'num_workers': NonNegativeInt,
    'prefetch_factor': PositiveInt | None,
    'persistent_workers': bool,
    'pin_memory': bool,
}
_OPTIMIZER = {
    'lr': NonNegativeFloat | None,
    'weight_decay': NonNegativeFloat,
    'nesterov': bool,
    ...: Any,
}
_SCHEDULER: dict = {**dict.fromkeys(('begin', 'power', 'gamma'), NonNegativeFloat), ...: Any}
_MULTIPLIERS = {'lr_mult': NonNegativeFloat, 'decay_mult': NonNegativeFloat, ...: Any}
_AMP_DTYPE = Literal[
    'float16', 'bfloat16', 'float32', 'torch.float16', 'torch.bfloat16', 'torch.float32'
]
_CONFIG: dict[Any, Any] = {
    'model': {
        'data_preprocessor': {
            'size': Pair[PositiveInt] | None,
            'size_divisor': PositiveInt | None,
            'mean': Sequence[float] | None,
            'std': Sequence[PositiveFloat] | None,
            ...: Any,
        },
        'backbone': {'init_cfg': dict | Sequence[dict] | None, ...: Any},
        'decode_head': dict | Sequence[dict],
        'test_cfg': {
            'mode': Literal['whole', 'slide', 'slide_flip'],
            'crop_size': Pair[PositiveInt] | None,
            'stride': Pair[PositiveInt] | None,
            ...: Any,
        },
        ...: Any,
    },
    **dict.fromkeys(('train_dataloader', 'val_dataloader', 'test_dataloader'), _DATALOADER),
    **dict.fromkeys(
        ('val_evaluator', 'test_evaluator', 'param_scheduler'), dict | Sequence[dict] | None
    ),
    'train_cfg': {
        **dict.fromkeys(
            ('type', 'by_epoch', 'val_begin', 'val_interval', 'dynamic_intervals'), Any
        ),
        'max_iters': PositiveInt | None,
        'max_epochs': PositiveInt | None,
    },
    'optim_wrapper': {
        'optimizer': _OPTIMIZER,
        'accumulative_counts': PositiveInt,
        'dtype': _AMP_DTYPE | torch.dtype | None,
        'clip_grad': {'max_norm': PositiveFloat, 'clip_value': PositiveFloat, ...: Any},
        'paramwise_cfg': {'custom_keys': {...: _MULTIPLIERS}, ...: Any},
        ...: Any,
    },
    'auto_scale_lr': {'enable': bool, 'base_batch_size': PositiveInt},
    'randomness': {
        'seed': Annotated[int, Field(ge=0, lt=2**32)] | None,
        'deterministic': bool,
        'diff_rank_seed': bool,
    },
    'default_hooks': {
        'logger': {'interval': PositiveInt, ...: Any},
        'checkpoint': {'interval': Annotated[int, Field(ge=-1)], 'by_epoch': bool, ...: Any},
        'visualization': {'interval': PositiveInt, 'draw': bool, ...: Any},
        ...: Any,
    },
    'env_cfg': {
        'cudnn_benchmark': bool,
        'mp_cfg': {
            'mp_start_method': Literal['fork', 'forkserver', 'spawn'],
            'opencv_num_threads': int,
        },
        ...: Any,
    },
    'default_scope': str | None,
    'visualizer': {'vis_backends': dict | Sequence[dict] | None, ...: Any},
    'custom_hooks': Sequence[Any] | None,
    'log_level': Literal['NOTSET', 'DEBUG', 'INFO', 'WARNING', 'ERROR', 'CRITICAL'] | int,
    'load_from': str | None,
    'resume': bool | None,
    'find_unused_parameters': bool,
    'compile': bool | Literal['auto'] | dict | None,
    'scenario': dict | None,
    'method': dict | None,
    'later_steps': {**get_annotations(StepSchedule), 'optimizer': _OPTIMIZER},
    'scoring': get_annotations(EvaluationOptions),
    'start_step': NonNegativeInt | None,
    'last_step': NonNegativeInt | None,
    ...: Any,
}
# mmengine requires all entries of a group, or none.
_GROUPS = (
    ('train_dataloader', 'train_cfg', 'optim_wrapper'),
    ('val_dataloader', 'val_cfg', 'val_evaluator'),
    ('test_dataloader', 'test_cfg', 'test_evaluator'),
)
_COMPILE = dict.fromkeys((*get_annotations(torch.compile), 'target'), Any)
# The length of a step is unknown until its data is read. No scheduler begins after this one.
_MAX_ITERATIONS = 10**9


def validate_config(config: Mapping[str, Any]) -> None:
    """Check the types and ranges of a config's options. The scenario is checked when it is parsed.

    Args:
        config: A whole config, as plain data.

    Raises:
        InputError: For the first invalid option, with its name and value.
    """
    validate_options(_CONFIG, config, '')
    test_config = (config.get('model') or {}).get('test_cfg') or {}
    if test_config.get('mode') == 'slide':
        for key in ('crop_size', 'stride'):
            validate_value(Pair[PositiveInt], test_config.get(key), f'model.test_cfg.{key}')
    if config.get('adaptation'):
        Adaptation.from_config(config['adaptation'])
    # A plain mmseg config may use the registries of other packages.
    if config.get('scenario') or config.get('method'):
        with DefaultScope.overwrite_default_scope(config.get('default_scope') or 'mmseg'):
            _validate_required_entries(config)
            build_parts(config.get('method') or {})
            _validate_components(config)
            _validate_optimization(config)


def _validate_required_entries(config: Mapping[str, Any]) -> None:
    validate_value(dict, config.get('model'), 'model')
    for group in _GROUPS:
        missing_keys = [key for key in group if config.get(key) is None]
        if 0 < len(missing_keys) < len(group):
            raise InputError(
                f'{missing_keys[0]} is missing or None: set all of {", ".join(group)}, or none.'
            )
        if not missing_keys:
            validate_value(dict, config[group[0]].get('dataset'), f'{group[0]}.dataset')


def _validate_components(config: Mapping[str, Any]) -> None:
    for name, component in _find_components(config.get('model'), 'model'):
        # Nested entries such as `init_cfg` belong to other registries.
        if MODELS.module_dict.get(str(component['type'])):
            _resolve_component(MODELS, component, name)
    for split in ('train', 'val', 'test'):
        for name, transform in _find_components(config.get(key := f'{split}_dataloader'), key):
            if name.rpartition('.')[0].endswith('.pipeline'):
                _resolve_component(TRANSFORMS, transform, name)
                with convert_errors(f'{name}={transform!r} is invalid'):
                    TRANSFORMS.build(transform)
    hooks, visualizer = config.get('default_hooks') or {}, config.get('visualizer') or {}
    for name, registry, entries in (
        ('runner_type', registries.RUNNERS, {'type': config.get('runner_type', 'ContinualRunner')}),
        ('val_evaluator', METRICS, config.get('val_evaluator')),
        ('test_evaluator', METRICS, config.get('test_evaluator')),
        ('custom_hooks', HOOKS, config.get('custom_hooks')),
        ('default_hooks.visualization', HOOKS, hooks.get('visualization')),
        ('visualizer', registries.VISUALIZERS, 'type' in visualizer and visualizer),
        ('visualizer.vis_backends', registries.VISBACKENDS, visualizer.get('vis_backends')),
    ):
        for entry in [entries] if isinstance(entries, dict) else entries or ():
            if isinstance(entry, dict):
                _resolve_component(registry, entry, name)
    if isinstance(config.get('compile'), dict):
        validate_options(_COMPILE, config['compile'], 'compile')


def _validate_optimization(config: Mapping[str, Any]) -> None:
    """Build the optimizers and schedulers on a dummy parameter, which runs their own checks."""
    wrapper = config.get('optim_wrapper') or {}
    if 'type' in wrapper:
        _resolve_component(registries.OPTIM_WRAPPERS, wrapper, 'optim_wrapper')
    for step, section in enumerate(('optim_wrapper', 'later_steps')):
        options = (config.get(section) or {}).get('optimizer') or wrapper.get('optimizer')
        if not options:
            continue
        cls = _resolve_component(registries.OPTIMIZERS, options, f'{section}.optimizer')
        if not cls.__module__.startswith('torch.optim.'):  # Others may need a process group.
            continue
        arguments = {k: v for k, v in options.items() if k not in ('type', 'fused')}
        with convert_errors(f'{section}.optimizer={options!r} is invalid'):
            optimizer = cls([torch.zeros(2, 2)], **arguments)
        schedule = StepSchedule.from_config({**config, 'train_cfg': {}}, step)
        name = 'later_steps.param_scheduler' if step else 'param_scheduler'
        for scheduler in schedule.schedulers:
            validate_options(_SCHEDULER, scheduler, name)
        replace(schedule, max_iters=_MAX_ITERATIONS).build_schedulers(OptimWrapper(optimizer), 1, 0)


def _find_components(value: Any, name: str) -> Iterator[tuple[str, dict]]:
    """Yield each nested dict that has a ``type``, with its name as ``--cfg-options`` spells it."""
    if isinstance(value, dict) and 'type' in value:
        yield name, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find_components(item, f'{name}.{key}')


def _resolve_component(registry: Registry, component: Mapping[str, Any], name: str) -> Any:
    """Return the class of a component, after checking the arguments of a built-in one."""
    arguments = dict(component)
    cls = type_name = arguments.pop('type', None)
    if isinstance(type_name, str):
        with convert_errors(f'{name}.type={type_name!r} is invalid'):
            cls = registry.get(type_name)
    if not callable(cls):
        raise InputError(
            f'{name}.type is {type_name!r}, which is not registered: if it is your own, name its '
            'module with --import MODULE.'
        )
    if cls.__module__.startswith('mmcsseg.') and registry in (MODELS, TRANSFORMS):
        validate_options(cls, arguments, name)
    return cls
