"""Loading a config and merging ``--cfg-options`` into it."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from mmengine.config import Config

from ..compat import resolve_config_path, strip_scopes
from .errors import InputError
from .validation import convert_errors

ConfigSource: TypeAlias = str | Path | Config


def load_config(source: ConfigSource, options: Mapping[str, Any] | None = None) -> Config:
    """Return a copy of a config with ``options`` merged in, as ``--cfg-options`` does.

    Args:
        source: A config or its path, which may begin with ``mmcsseg::`` or ``mmseg::``.
        options: New values by dotted key. ``data_root`` also applies to every dataset that uses
            the config's ``data_root``.
    """
    if isinstance(source, Config):
        config = source
    else:
        with convert_errors(f'The config {source} cannot be read'):
            path = resolve_config_path(str(source))
            if not Path(path).is_file():
                raise InputError(f'The config {source} does not exist.')
            config = Config.fromfile(path)
    config = copy.deepcopy(config)
    options = dict(options or {})
    if 'data_root' in options:
        for entry in iterate_dicts(list(config.values())):
            if 'data_root' in entry and entry['data_root'] == config.get('data_root'):
                entry['data_root'] = str(options['data_root'])
    with convert_errors(f'The options {options} do not fit the config'):
        config.merge_from_dict(strip_scopes(options))
    return config


def iterate_dicts(value: object) -> Iterator[dict]:
    """Yield every dict in nested dicts, lists and tuples, parents first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from iterate_dicts(item)
