"""Validation of options against type annotations, which also carry the ranges."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from .errors import InputError

T = TypeVar('T')

PositiveInt: TypeAlias = Annotated[int, Field(gt=0)]
NonNegativeInt: TypeAlias = Annotated[int, Field(ge=0)]
PositiveFloat: TypeAlias = Annotated[float, Field(gt=0)]
NonNegativeFloat: TypeAlias = Annotated[float, Field(ge=0)]
Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1)]
PositiveFraction: TypeAlias = Annotated[float, Field(gt=0, le=1)]
NonEmpty: TypeAlias = Annotated[Sequence[T], Field(min_length=1)]
Pair: TypeAlias = Annotated[Sequence[T], Field(min_length=2, max_length=2)]

# Strict mode converts nothing: 'no' is not a bool, and True is not an int.
_PYDANTIC_CONFIG = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


def validate_value(annotation: Any, value: Any, name: str) -> None:
    """Check one option against a type annotation.

    Args:
        annotation: The expected type, such as ``PositiveInt | None``.
        value: The value of the option.
        name: The name of the option in the error message, such as ``'scoring.samples'``.

    Raises:
        InputError: If ``value`` does not match ``annotation``.
    """
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    try:
        # Configs use lists and tuples interchangeably.
        normalized = tuple(value) if isinstance(value, list | range) else value
        _build_adapter(annotation, repr(annotation)).validate_python(normalized)
    except ValidationError as error:
        # A union reports one error per member. An error in a sequence item is the most specific.
        errors = error.errors()
        item_errors = [e for e in errors if any(isinstance(part, int) for part in e['loc'])]
        subject = f'Each item of {name}' if item_errors else name
        requirements = dict.fromkeys(_format_requirement(e['msg']) for e in item_errors or errors)
        expected = ' or '.join(requirements).replace(' or be ', ' or ')
        raise InputError(f'{subject} must {expected}, not {value!r}.') from None


def validate_options(
    schema: Callable[..., Any] | Mapping[Any, Any], options: Any, name: str
) -> dict[str, Any]:
    """Check the keys and values of a dict of options.

    Args:
        schema: A class or function whose annotated parameters are the valid options, or a mapping
            from each valid key to its annotation or to a nested dict schema. The key ``...``
            stands for all other keys. Required parameters are not enforced.
        options: The options. None is equivalent to an empty dict.
        name: The name of the dict in error messages, such as ``'later_steps'``.

    Returns:
        A shallow copy of ``options``, with the values unchanged.

    Raises:
        InputError: If a key is unknown, or a value does not match its annotation.
    """
    validate_value(Mapping[Any, Any] | None, options, name)
    options = dict(options or {})
    if not isinstance(schema, Mapping):
        schema = get_annotations(schema)
    for key, value in options.items():
        if key not in schema and ... not in schema:
            raise InputError(f'{name} has {key!r}; it takes {", ".join(schema) or "no options"}.')
        expected = schema.get(key, schema.get(...))
        validate = validate_options if isinstance(expected, dict) else validate_value
        validate(expected, value, f'{name}.{key}' if name else key)
    return options


def get_annotations(function: Callable[..., Any]) -> dict[Any, Any]:
    """Return the schema of a class or function for :func:`validate_options`."""
    return {
        ... if parameter.kind is parameter.VAR_KEYWORD else name: (
            Any if parameter.annotation is parameter.empty else parameter.annotation
        )
        for name, parameter in inspect.signature(function).parameters.items()
    }


@contextmanager
def convert_errors(description: str) -> Iterator[None]:
    """Raise an InputError for any exception of code that only evaluates the user's options.

    Args:
        description: The beginning of the message, which the original exception follows.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = ' '.join(str(error).split())
        raise InputError(f'{description}: {type(error).__name__}: {cause}') from error


@cache
def _build_adapter(annotation: Any, annotation_text: str) -> TypeAdapter:
    """``annotation_text`` is part of the cache key: unions are equal in any order, unlike their errors."""
    return TypeAdapter(annotation, config=_PYDANTIC_CONFIG)


def _format_requirement(message: str) -> str:
    """Convert pydantic's ``'Input should be a valid integer'`` to ``'be a valid integer'``."""
    if 'Sequence' in message:
        return 'be a list'
    return re.sub(r'^\w+ should | after validation.*', '', message)
