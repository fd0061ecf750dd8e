"""Class names: which one is the background, and which ones differ only in spelling."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from ..utils.errors import InputError

BACKGROUND = 'background'
_BACKGROUND_SPELLINGS = frozenset({
    BACKGROUND, 'backgrounds', 'backgroud', 'backround', 'backgnd', 'bg', 'bkg', 'bckg', 'bgd',
    'bkgd', 'bkgnd', 'achtergrond', 'arrièreplan', 'fond', 'fondo', 'fundo', 'hintergrund', 'sfondo',
    'фон', '背景', '배경',
})  # fmt: skip


def normalize_class_name(name: str) -> str:
    """Return ``name`` without differences of case, character width and word separators."""
    characters = unicodedata.normalize('NFKC', name)
    key = re.sub(r'[\s_\-\'"\u200b-\u200f\ufeff]', '', characters)
    # The letters 'a' and 'A' may be two classes.
    return key.casefold() if len(key) > 1 else name


def find_background(names: Iterable[str]) -> str | None:
    """Return the name that is a usual spelling of the background, preferring the full word."""
    keys = {name: normalize_class_name(name).strip('<>[]()') for name in names}
    matches = [name for name, key in keys.items() if key in _BACKGROUND_SPELLINGS]
    return min(matches, key=lambda name: keys[name] != BACKGROUND, default=None)


def replace_names(value: Any, new_names: Mapping[str, str]) -> Any:
    """Apply ``new_names`` to a dict's keys, or to a list's or tuple's strings; keep other values."""
    if isinstance(value, dict):
        return {new_names.get(key, key): item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(new_names.get(v, v) if isinstance(v, str) else v for v in value)
    return value


def format_removed_name(number: int) -> str:
    """Return the reserved name of the output that a removed class leaves in a model."""
    return f'<removed {number}>'


def is_removed_class(name: str) -> bool:
    """Return whether ``name`` is from :func:`format_removed_name`."""
    return re.fullmatch(r'<removed \d+>', name) is not None


def check_class_name(name: object, option: str) -> None:
    """Raise an InputError unless ``name``, from ``option``, is text that can be written to a file."""
    if not isinstance(name, str):
        raise InputError(f'{option} has the class name {name!r}, which is not a string.')
    if re.search('[\ud800-\udfff]', name):
        raise InputError(
            f'{option} has the class name {name!a}, which is not UTF-8: set the terminal or '
            'the script to UTF-8.'
        )


def check_distinct_spelling(name: str, known_names: Iterable[str]) -> None:
    """Raise an InputError if the new class ``name`` is another spelling of one of ``known_names``."""
    for known_name in known_names:
        if normalize_class_name(known_name) == normalize_class_name(name):
            raise InputError(
                f'The class {name!r} differs from the class {known_name!r} only in case or '
                f'spacing: write {known_name!r} for the same class, or choose a distinct name.'
            )
