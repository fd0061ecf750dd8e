"""Writing a config as Python source that mmengine reads back unchanged.

``Config.pretty_text`` does not: it sorts the keys, breaks on a key that holds a quote or is a keyword,
and leaves ``{{...}}`` in strings, which ``Config.fromfile`` expands.
"""

import keyword
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.config import Config

from .provenance import sign_config

_LINE_LENGTH = 100
_INDENT = '    '


def format_config(config: Mapping[str, Any], command: str) -> bytes:
    """Return the content of a ``config.py`` that is signed as an output of ``command``."""
    source = ''.join(f'{key} = {_format_value(value)}\n' for key, value in config.items())
    return sign_config(source.encode(), command)


def list_config_files(config: Config) -> list[str]:
    """Return the path of ``config`` and of each file that it inherits from."""
    # mmengine keeps no list of them, but precedes the text of each with its absolute path.
    return [config.filename, *filter(os.path.isabs, config.text.splitlines())]


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        if all(_is_argument_name(key) for key in value):
            return _join_items('dict(', [f'{k}={_format_value(v)}' for k, v in value.items()], ')')
        items = [f'{_format_value(k)}: {_format_value(v)}' for k, v in value.items()]
        return _join_items('{', items, '}')
    if isinstance(value, list):
        return _join_items('[', list(map(_format_value, value)), ']')
    if isinstance(value, tuple):
        return _join_items('(', list(map(_format_value, value)), ')')
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, int | float):
        return repr(value)
    # A class is written as the name that it is registered under.
    return re.sub(r'(?<=\{)\{', r'\\x7b', repr(str(getattr(value, '__name__', value))))


def _is_argument_name(key: Any) -> bool:
    # Python normalizes identifiers outside ASCII.
    is_identifier = isinstance(key, str) and key.isascii() and key.isidentifier()
    return is_identifier and not keyword.iskeyword(key) and key != '__debug__'


def _join_items(opening: str, items: list[str], closing: str) -> str:
    line = f'{items[0]},' if opening == '(' and len(items) == 1 else ', '.join(items)
    if '\n' not in line and len(line) <= _LINE_LENGTH - 6 * len(_INDENT):
        return f'{opening}{line}{closing}'
    body = ''.join(f'\n{item},' for item in items).replace('\n', f'\n{_INDENT}')
    return f'{opening}{body}\n{closing}'
