"""Building each step's optimizer, and selecting its precision."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import OPTIMIZERS

from ...compat import get_amp_dtype, suppress_info_logs
from ...continual import Learner
from ...models.utils.classifiers import get_new_layers
from ...utils.errors import InputError
from .step_schedule import StepSchedule

# With these learning rates a new classifier row converges within about 100 iterations.
# They are for 128 input channels: a logit's change is proportional to that number.
_CLASSIFIER_LR = {'sgd': 0.007, 'adaptive': 0.002}


def get_half_dtype(optim_config: Mapping[str, Any], device: torch.device) -> torch.dtype | None:
    """Return the autocast dtype that an ``optim_wrapper`` config requests, or None for float32."""
    if optim_config.get('type') != 'AmpOptimWrapper':
        return None
    if requested := optim_config.get('dtype'):
        return getattr(torch, str(requested).removeprefix('torch.'))
    return get_amp_dtype(device)


def build_optimizer(
    learner: Learner, config: Mapping[str, Any], schedule: StepSchedule
) -> OptimWrapper:
    """Build a new optimizer over the trainable parameters, from an ``optim_wrapper`` config."""
    if not (schedule.optimizer or config.get('optimizer')):
        raise InputError('optim_wrapper.optimizer is missing or None, but the method needs one.')
    config = {**config, 'optimizer': dict(schedule.optimizer or config['optimizer'])}
    if schedule.optimizer:
        config = {k: v for k, v in config.items() if k not in ('constructor', 'paramwise_cfg')}
    on_gpu = learner.device.type == 'cuda'
    if config.get('type') == 'AmpOptimWrapper':
        config.pop('dtype', None)
        # The learner does its own casting. Only float16 needs its losses scaled.
        if not (on_gpu and learner.half_dtype == torch.float16):
            config['type'] = 'OptimWrapper'
            config.pop('loss_scale', None)
    type_name = config['optimizer']['type']
    cls = OPTIMIZERS.get(type_name) if isinstance(type_name, str) else type_name
    is_fusable = cls in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    if on_gpu and is_fusable and 'fused' in inspect.signature(cls).parameters:
        config['optimizer'].setdefault('fused', not config['optimizer'].get('foreach'))
    with suppress_info_logs():
        wrapper = build_optim_wrapper(learner.model, config)
    learner.use_loss_scaler(getattr(wrapper, 'loss_scaler', None))
    if part_parameters := list(learner.parts.parameters()):
        wrapper.optimizer.add_param_group({'params': part_parameters})

    classifier_lrs = _get_classifier_lrs(learner, schedule.classifier_lr, cls is torch.optim.SGD)
    # mmengine makes a group per parameter, and an optimizer launches its kernels once per group.
    groups: dict[str, dict] = {}
    for group in wrapper.optimizer.param_groups:
        for parameter in filter(lambda p: p.requires_grad, group['params']):
            lr = classifier_lrs.get(parameter, group['lr'] * schedule.lr_mult)
            options = {**group, 'lr': lr, 'params': []}
            options.pop('name', None)
            groups.setdefault(repr(options), options)['params'].append(parameter)
    wrapper.optimizer.param_groups[:] = groups.values()
    return wrapper


def _get_classifier_lrs(learner: Learner, lr: Any, is_sgd: bool) -> dict[torch.Tensor, float]:
    """Return the learning rate of each newly initialized parameter."""
    if lr is None:
        return {}
    base_lr = _CLASSIFIER_LR['sgd' if is_sgd else 'adaptive']
    return {
        parameter: base_lr * 128 / width if lr == 'auto' else lr
        for module, width in get_new_layers(learner.model).items()
        for parameter in module.parameters()
    }
