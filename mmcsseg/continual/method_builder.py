"""Building a method's parts, and rejecting incompatible combinations."""

from collections.abc import Mapping
from typing import Any

from mmseg.registry import MODELS

from ..utils.errors import InputError
from ..utils.validation import convert_errors, validate_options
from .part import Part

# Only one part of a method may do each of these.
CAPABILITIES = {
    'labels': 'define the label policy',
    'fit': 'define how the classes are learned',
    'gradients': 'train the whole network by gradients',
    'softmax': 'train a softmax over all classes',
    'sigmoid': 'train one sigmoid for each class',
    'layers': 'select the trainable weights',
    'branches': 'give each step a branch',
    'frozen_statistics': 'freeze the batch norm statistics',
    'memory': 'store images',
    'replay': 'read stored images',
}


def build_parts(method: Mapping[str, Any]) -> dict[str, Part]:
    """Build the parts of a config's ``method``, by name; raise ``InputError`` if they conflict."""
    parts = {
        name: _build_part(name, config) for name, config in method.items() if config is not None
    }
    titles = {name: f'method.{name} ({type(part).__name__})' for name, part in parts.items()}
    providers: dict[str, str] = {}
    for name, part in parts.items():
        for capability in part.provides:
            if providers.setdefault(capability, name) != name:
                raise InputError(
                    f'{titles[providers[capability]]} and {titles[name]} both '
                    f'{CAPABILITIES.get(capability, f"provide {capability}")}: set one of them to None.'
                )
    # A user's own loss need not declare what it provides.
    if 'fit' not in providers:
        return parts
    for name, part in parts.items():
        if missing := [capability for capability in part.requires if capability not in providers]:
            raise InputError(
                f'{titles[name]} needs the method to {CAPABILITIES.get(missing[0], missing[0])}, which '
                f'with {titles[providers["fit"]]} it does not: set method.{name}=None.'
            )
    return parts


def describe_step_0(method: Mapping[str, Any]) -> list[Any]:
    """Describe what a method does at step 0. Equal descriptions give equal weights there."""
    return [
        method[name] if part.step_0 == Part.step_0 else part.step_0
        for name, part in build_parts(method).items()
        if part.step_0 is not None
    ]


def _build_part(name: str, config: Any) -> Part:
    type_name = config.get('type') if isinstance(config, Mapping) else None
    cls = MODELS.get(type_name) if isinstance(type_name, str) else type_name
    if not (isinstance(cls, type) and issubclass(cls, Part)):
        raise InputError(
            f'method.{name} must be a dict whose type is a registered part, not {config!r}. If it is '
            'your own, name its module with --import MODULE.'
        )
    # A user's annotations may be approximate, so only the built-in parts' are enforced.
    if cls.__init__.__module__.startswith('mmcsseg.'):
        arguments = {key: value for key, value in config.items() if key not in ('type', '_scope_')}
        validate_options(cls, arguments, f'method.{name}')
    with convert_errors(f'method.{name}={config!r} is invalid'):
        return MODELS.build(config)
