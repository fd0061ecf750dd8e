"""The options and presets of self-adaptation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, get_args

from pydantic import Field

from ..utils.validation import (
    Fraction,
    NonEmpty,
    NonNegativeFloat,
    NonNegativeInt,
    Pair,
    PositiveFloat,
    PositiveInt,
    validate_options,
    validate_value,
)

Level: TypeAlias = Literal['none', 'san', 'views', 'full']
Variant: TypeAlias = Literal['plain', 'mirror', 'grey', 'mirror+grey']
Scale: TypeAlias = Annotated[float, Field(ge=0.01, le=4)]

PRESETS: dict[str, dict[str, Any]] = {
    'published': {
        'level': 'full',
        'alpha': 0.1,
        'scales': (0.25, 0.5, 0.75),
        'variants': ('plain', 'mirror+grey'),
        'mode': 'released',
        'lr': 0.05,
    },
    'fast': {'level': 'full', 'iterations': 4, 'update_scale': 0.5, 'lr': 0.01},
}


@dataclass(frozen=True)
class Adaptation:
    """A config's ``adaptation``; docs/adaptation.md describes each setting."""

    level: Level = 'full'
    alpha: Fraction = 0.1
    scales: NonEmpty[Scale] | None = None
    variants: NonEmpty[Variant] = ('plain', 'mirror')
    threshold: Fraction = 0.7
    mode: Literal['released', 'blend'] = 'blend'
    iterations: NonNegativeInt = 10
    lr: NonNegativeFloat = 0.01
    update_scale: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    frozen: Sequence[str] | None = None
    adapted: Sequence[str] | None = None
    max_size: Pair[PositiveInt] = (1024, 2048)
    amp: bool = False
    train_size: PositiveFloat | None = None

    @classmethod
    def from_config(
        cls, config: 'AdaptationSource', defaults: Mapping[str, Any] | None = None
    ) -> 'Adaptation':
        """Create options from the name of a level or preset, or a dict whose ``level`` may be either.

        Args:
            config: The name or the dict.
            defaults: Values for what neither ``config`` nor its preset sets.
        """
        if isinstance(config, Adaptation):
            return config
        settings = dict(config) if isinstance(config, Mapping) else {'level': config}
        level = settings.get('level', 'full')
        validate_value(Literal[(*get_args(Level), *PRESETS)], level, 'adaptation.level')
        if level in PRESETS:
            settings = {**PRESETS[level], **settings, 'level': PRESETS[level]['level']}
        settings = {**(defaults or {}), **settings}
        # Keys only: __post_init__ checks the values, after it has wrapped scalars in tuples.
        validate_options(dict.fromkeys(cls.__annotations__, Any), settings, 'adaptation')
        return cls(**settings)

    def __post_init__(self) -> None:
        for name in ('scales', 'variants', 'frozen', 'adapted', 'max_size'):
            if (value := getattr(self, name)) is not None:
                values = tuple(value) if isinstance(value, list | tuple) else (value,)
                object.__setattr__(self, name, values)
        validate_options(Adaptation, vars(self), 'adaptation')


AdaptationSource = Adaptation | Mapping[str, Any] | str
