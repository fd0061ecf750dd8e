"""Converting a plain mmseg checkpoint and its config to a :class:`Checkpoint`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..compat import strip_scopes
from ..continual import parse_scenario
from ..continual.class_names import BACKGROUND
from ..datasets.dataset_wrappers import build_dataset_meta, get_class_metadata
from ..datasets.metainfo import (
    ClassMetadata,
    collect_class_metadata,
    create_numbered_metadata,
    get_leaf_configs,
)
from ..evaluation import Results
from ..models.utils.classifiers import find_learned_outputs
from ..utils.config_loading import ConfigSource, load_config
from ..utils.errors import InputError
from .config_sanitizer import extract_config_entries, sanitize_config
from .format import Checkpoint
from .initial_state import get_mmseg_classes
from .safe_loading import read_checkpoint_file

_MMSEG_DEFAULT_THRESHOLD = 0.3


def load_any_checkpoint(
    path: str | Path, config: ConfigSource | None, *keys: str
) -> tuple[Checkpoint, dict[str, Any]]:
    """Load an mmcsseg checkpoint, or a plain mmseg one with its ``config``.

    For an mmcsseg checkpoint, ``config`` only replaces an embedded config that is rejected.

    Returns:
        The checkpoint, and the entries ``keys`` of its config, which are safe to build from.
    """
    content = read_checkpoint_file(path)
    if checkpoint := Checkpoint.from_content(content, path):
        try:
            return checkpoint, sanitize_config(checkpoint, path, *keys)
        except InputError:
            if config is None:
                raise
        return checkpoint, extract_config_entries(strip_scopes(load_config(config)), *keys)
    if config is None:
        raise InputError(f'{path} is a plain mmseg checkpoint: name its config with --config.')
    checkpoint = convert_mmseg_checkpoint(content, path, config)
    return checkpoint, extract_config_entries(checkpoint.config, *keys)


def convert_mmseg_checkpoint(
    content: dict[str, Any], path: str | Path, config: ConfigSource
) -> Checkpoint:
    """Convert the ``content`` of a plain mmseg checkpoint to step 0 of a one-step scenario."""
    config_dict = strip_scopes(load_config(config))
    if 'decode_head' not in config_dict.get('model', {}):
        raise InputError(f'The config {config} has no model with a decode_head.')
    num_outputs, names = get_mmseg_classes(content, path)
    if num_outputs == 1:
        content = _expand_binary_head(content, config_dict['model'], path)
        num_outputs, both_names = get_mmseg_classes(content, path)
        names = both_names or (names and [BACKGROUND, *names])
    classes: dict[str, ClassMetadata] = {}
    with suppress(
        InputError, KeyError, TypeError
    ):  # An inference config need not describe its data.
        classes = collect_class_metadata(
            get_leaf_configs(config_dict['train_dataloader']['dataset'])
        )
    meta = content['meta'].get('dataset_meta')
    if names is not None and isinstance(meta, dict) and 'values' in meta:  # One of our exports.
        classes = get_class_metadata(meta)
    elif names is not None and names != list(classes):
        classes = create_numbered_metadata(names)
    if len(classes) != num_outputs:
        raise InputError(
            f'{path} has {num_outputs} outputs, and neither it nor {config} names that many classes: '
            'set train_dataloader.dataset.metainfo.classes in the config.'
        )
    # An export of an early step has outputs for classes that it has not learned.
    is_learned = find_learned_outputs(content['state_dict'])
    assert is_learned is not None
    scenario = parse_scenario(list(classes), [is_learned.nonzero().flatten().tolist()])
    results = Results('', scenario.to_dict(), {}, None, None, {})
    dataset_meta = build_dataset_meta(classes)
    if isinstance(meta, dict):  # An export keeps its intensity range.
        intensity_keys = ('intensity_range', 'is_intensity_explicit')
        dataset_meta |= {key: meta[key] for key in intensity_keys if key in meta}
    return Checkpoint(content['state_dict'], dataset_meta, scenario, 0, config_dict, results)


def _expand_binary_head(
    content: dict[str, Any], model_config: dict[str, Any], path: str | Path
) -> dict[str, Any]:
    """Return ``content`` with two logits for its one sigmoid, and update ``model_config`` to match.

    The logits are 0 and z - logit(threshold), so their argmax is mmseg's sigmoid(z) > threshold.
    """
    head, weights = model_config['decode_head'], content['state_dict']
    if (head.get('out_channels') or head.get('num_classes')) != 1:
        raise InputError(f'{path} has one output, but its config lacks decode_head.out_channels=1.')
    threshold = _MMSEG_DEFAULT_THRESHOLD if head.get('threshold') is None else head['threshold']
    offset = torch.tensor(float(threshold)).logit(eps=1e-7)
    expanded = {
        key: value for key, value in weights.items() if not key.startswith('auxiliary_head')
    }
    for name, shift in (('weight', 0), ('bias', offset)):
        row = weights[f'decode_head.conv_seg.{name}'].float()
        expanded[f'decode_head.conv_seg.{name}'] = torch.cat([torch.zeros_like(row), row - shift])
    head.update(num_classes=2, out_channels=None, threshold=None)
    model_config['auxiliary_head'] = None
    return {**content, 'state_dict': expanded}
