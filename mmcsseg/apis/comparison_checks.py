"""Checks of which runs may share a step 0, and which are comparable."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.format import to_serializable
from ..continual import Scenario
from ..continual.method_builder import describe_step_0
from ..datasets.metainfo import get_leaf_configs
from ..models.utils.classifiers import get_growable_type
from ..utils.errors import InputError
from ..utils.files import compute_data_digest

_STEP_0_KEYS = (
    'data_preprocessor', 'optim_wrapper', 'param_scheduler', 'train_cfg', 'auto_scale_lr',
    'randomness', 'load_from', 'start_step',
)  # fmt: skip


def get_step_0_identity(config: Mapping[str, Any], scenario: Scenario) -> list[Any]:
    """Return every config value that the weights after step 0 depend on."""
    model = dict(config['model'])
    if step_arguments := get_growable_type(model).step_arguments:
        model = {k: v for k, v in model.items() if k not in step_arguments}
        model['type'] = 'EncoderDecoder'
    dataloader, steps = config['train_dataloader'], config['scenario']['steps']
    # The disjoint protocol and a validation split select step 0's images by the later steps too.
    selection = scenario.overlapped or sorted(scenario.get_future_classes(0))
    first_step = None if isinstance(steps, str) else steps[0]
    return [
        model,
        describe_step_0(config.get('method') or {}),
        [config.get(key) for key in _STEP_0_KEYS],
        [dataloader['dataset'], dataloader.get('batch_size'), first_step],
        [sorted(scenario.steps[0].classes), scenario.steps[0].domains, scenario.background],
        scenario.to_dict() if scenario.val_split else selection,
    ]


def get_protocol(
    config: Mapping[str, Any], scenario: Scenario, eval_protocol: dict
) -> dict[str, Any]:
    """Return the values that comparable runs must share. Joint training has no step structure."""
    leaves = get_leaf_configs(to_serializable(config['train_dataloader']['dataset']))
    steps = [step for step in config['scenario']['steps'] if isinstance(step, dict)]
    leaves += [to_serializable(step['train']) for step in steps if step.get('train')]
    protocol = {
        **{f'scoring ({key})': value for key, value in eval_protocol.items()},
        'training data': compute_data_digest([
            {k: v for k, v in leaf.items() if k not in ('pipeline', 'data_root')} for leaf in leaves
        ]),
        'classes': sorted(scenario.get_seen_classes(len(scenario.steps))),
        'background': scenario.background,
        'val_split': scenario.val_split,
    }  # fmt: skip
    if len(scenario.steps) > 1:
        protocol['steps'] = [(len(step.classes), step.domains) for step in scenario.steps]
        protocol['overlapped'] = scenario.overlapped
    return protocol


def check_protocols(protocols: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise an InputError if two ``protocols``, given by run name, differ in a key that both have."""
    first_values: dict[str, tuple[str, Any]] = {}
    for name, protocol in protocols.items():
        for key, value in protocol.items():
            other, expected = first_values.setdefault(key, (name, value))
            if value != expected:
                raise InputError(
                    f'{name} and {other} differ in their {key}, so they are not comparable: '
                    'give each its own --work-dir.'
                )


def check_orders(runs: Sequence[tuple[Path, Scenario]]) -> None:
    """Raise an InputError if runs under one order name add different classes at some step."""
    for order in {work_dir.parent.name for work_dir, _ in runs}:
        check_protocols({
            str(work_dir): {'class order': [sorted(step.classes) for step in scenario.steps]}
            for work_dir, scenario in runs
            if work_dir.parent.name == order and len(scenario.steps) > 1
        })  # fmt: skip
