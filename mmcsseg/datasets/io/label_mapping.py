"""What the values in a user's masks mean: ``--classes``, ``--ignore`` and ``--others``."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...continual.class_names import BACKGROUND, check_class_name, find_background
from ...ops import ANY_OLD, IGNORE, MAX_CLASSES
from ...utils.errors import InputError

OTHERS = (BACKGROUND, 'unlabelled', 'ignore')
COLOR_OFFSET = 1 << 24
"""A color's code is this plus 0xRRGGBB. A gray's code is its level, as any other value's is."""

TRANSPARENT, NAN = 2 * COLOR_OFFSET, 2 * COLOR_OFFSET + 1
"""The codes of a pixel with alpha 0, and of a float that is NaN or an extreme no-data value."""

_KEYWORDS = {'transparent': TRANSPARENT, 'nan': NAN}
# The commas of other scripts separate entries too, unless they are inside a name.
_SEPARATOR = r',|[\uff0c\u3001\uff64\ufe50\u060c](?=\s*$|[^,\uff0c\u3001\uff64\ufe50\u060c]+=)'


@dataclass(frozen=True)
class LabelMapping:
    """The class of each code in a directory's masks.

    Attributes:
        names: Class names by code. Several codes may share a name.
        ignore: The ignored code, if any.
        others: The meaning of unnamed codes: one of ``OTHERS``, or None if they are errors.
        color_codes: The codes that were specified as colors.
    """

    names: Mapping[int, str]
    ignore: int | None
    others: str | None
    color_codes: frozenset[int]

    @classmethod
    def parse(
        cls,
        classes: str | Mapping[int | str, str],
        ignore: int | str | None = None,
        others: str | None = None,
    ) -> 'LabelMapping':
        """Parse the label flags.

        Args:
            classes: ``'1=road, 128-255=rust, #ff0000=crack'``, or the same as a mapping.
            ignore: The value to ignore; by default 255, unless ``classes`` names it.
            others: The meaning of unnamed values, one of ``OTHERS``.
        """
        if isinstance(classes, str):
            texts = re.split(_SEPARATOR, classes.replace('\uff1d', '='))
            entries = [text.partition('=')[::2] for text in texts if text.strip()]
        else:
            entries = [(str(value), name) for value, name in classes.items()]
        names: dict[int, str] = {}
        color_codes: set[int] = set()
        for value, name in entries:
            check_class_name(name, '--classes')
            value = unicodedata.normalize('NFKC', value)
            codes, name = _parse_codes(value), unicodedata.normalize('NFC', name.strip())
            if not name or re.search(r'\W#?\w*\d\w*\s*=', name):
                raise InputError(
                    f'--classes takes VALUE=NAME with commas between, as in 1=road,2=car, not {value}={name}.'
                )
            for code in codes:
                if code in names:
                    raise InputError(f'--classes names the value {format_code(code)} twice.')
                names[code] = BACKGROUND if name.lower() == BACKGROUND else name
            color_codes.update(codes if '#' in value else ())
        if not set(names.values()) - {find_background(names.values())}:
            raise InputError('--classes must name a class besides the background, as in 1=road.')
        if others not in (None, *OTHERS):
            raise InputError(f'--others takes {", ".join(OTHERS)}, not {others!r}.')
        default_ignored = None if IGNORE in names else IGNORE
        ignored = default_ignored if ignore is None else parse_code(str(ignore), '--ignore')
        if ignored in names:
            raise InputError(f'{ignore} is both in --classes and the --ignore value.')
        mapping = cls(names, ignored, others, frozenset(color_codes))
        if len(mapping.classes) > MAX_CLASSES:
            raise InputError(
                f'--classes names {len(mapping.classes)} classes, but the limit is {MAX_CLASSES}.'
            )
        return mapping

    @cached_property
    def background(self) -> str | None:
        """The name of the background class, as the user spells it; None if there is none."""
        default = BACKGROUND if self.others == BACKGROUND else None
        return find_background(self.names.values()) or default

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The class names, the background first."""
        return tuple(dict.fromkeys(filter(None, [self.background, *self.names.values()])))

    @property
    def other_label(self) -> int | None:
        """The label of unnamed codes; None if ``others`` is not set."""
        return {BACKGROUND: 0, 'unlabelled': ANY_OLD, 'ignore': IGNORE}.get(self.others or '')

    def get_label(self, code: int) -> int | None:
        """Return the index of ``code`` in :attr:`classes`, ``IGNORE`` or ``ANY_OLD``; else None."""
        if code in self.names:
            return self.classes.index(self.names[code])
        if code == self.ignore:
            return IGNORE
        return 0 if code == TRANSPARENT and self.background else self.other_label

    def get_value_and_color(self, name: str) -> tuple[int | None, tuple[int, ...] | None]:
        """Return the (mask value, RGB color) of the class ``name``. At most one is not None."""
        code = next((code for code, other in self.names.items() if other == name), None)
        if code is None or code not in self.color_codes:
            return (code if code is not None and 0 <= code < 2**16 else None), None
        rgb = (code - COLOR_OFFSET).to_bytes(3, 'big') if code >= COLOR_OFFSET else [code] * 3
        return None, tuple(rgb)


def is_color_code(code: Any) -> Any:
    """Return whether a code, or each in an array, stands for an RGB color."""
    return (code >= COLOR_OFFSET) & (code < 2 * COLOR_OFFSET)


def format_code(code: int) -> str:
    """Return ``code`` in the syntax of ``--classes``."""
    if is_color_code(code):
        return f'#{code - COLOR_OFFSET:06x}'
    return next((word for word, other in _KEYWORDS.items() if other == code), str(code))


def _parse_codes(text: str) -> list[int]:
    """Parse one code or an inclusive range. The first code is the class's value in predictions."""
    bounds = re.fullmatch(r'\s*([0-9]{1,5})\s*-\s*([0-9]{1,5})\s*', text)
    if not bounds or int(bounds[1]) > int(bounds[2]):
        return [parse_code(text, '--classes')]
    codes = list(range(int(bounds[1]), int(bounds[2]) + 1))
    return codes if codes[0] == 0 else codes[::-1]


def parse_code(text: str, flag: str) -> int:
    """Return the code of a value, color or keyword; ``flag`` names its origin in the error."""
    text = text.strip()
    if re.fullmatch(r'#[0-9a-fA-F]{6}', text):
        red, green, blue = bytes.fromhex(text[1:])
        return red if red == green == blue else COLOR_OFFSET + int(text[1:], 16)
    if integer := re.fullmatch(r'(-?[0-9]{1,10})(\.0*)?', text):
        return int(integer[1])
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    raise InputError(
        f'{flag} needs a value such as 1, a color such as #ff0000, transparent or nan, not {text!r}.'
    )
