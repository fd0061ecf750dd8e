"""The checkpoint that a run began from, which must not change when the run is resumed."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..utils.errors import InputError
from .format import Checkpoint
from .safe_loading import read_checkpoint_file


def describe_origin(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's ``load_from`` and ``start_step``, and the weights' digest if they exist."""
    origin = _get_origin_options(config)
    if origin['load_from'] and Path(origin['load_from']).expanduser().is_file():
        digest = hashlib.sha256()
        for tensor in read_checkpoint_file(origin['load_from'])['state_dict'].values():
            digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        origin['digest'] = digest.hexdigest()
    return origin


def get_origin(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the origin of a checkpoint's run. Release 0.3.0 stored only the config, no digest."""
    return checkpoint.origin or _get_origin_options(checkpoint.config)


def check_same_origin(saved: Mapping[str, Any], current: Mapping[str, Any], work_dir: Path) -> None:
    """Reject resuming the run in ``work_dir``, which began from ``saved``, under another origin."""
    old_path, new_path = saved['load_from'], current['load_from']
    if 'digest' in saved and 'digest' in current:
        is_same = saved['digest'] == current['digest']
    else:
        is_same = _resolve_path(old_path) == _resolve_path(new_path)
    if not is_same:
        conflict = f'load_from={old_path!r}, not {new_path!r}'
        if old_path == new_path:
            conflict = f'other weights than load_from={old_path!r} now holds'
    elif old_path and (saved['start_step'] == 0) != (current['start_step'] == 0):
        conflict = f'start_step={saved["start_step"]}, not {current["start_step"]}'
    else:
        return
    raise InputError(
        f'The run in {work_dir} began with {conflict}: restore that, or choose another --work-dir.'
    )


def _get_origin_options(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config.get(key) for key in ('load_from', 'start_step')}


def _resolve_path(path: str | None) -> str | None:
    return os.path.realpath(os.path.expanduser(path)) if path else None
