"""The classes, mask values and colors of dataset configs."""

import colorsys
import inspect
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mmseg.registry import DATASETS

from ..compat import load_dataset_metainfo
from ..continual.class_names import check_class_name, check_distinct_spelling, find_background
from ..utils.errors import InputError
from .io.label_mapping import LabelMapping
from .mask_folder import MaskFolder, select_config_classes

# Hue increments of this size keep any number of colors distinct.
_GOLDEN_SECTION = 0.618034


@dataclass(frozen=True)
class ClassMetadata:
    """The value of a class in mask files, and its RGB color."""

    value: int
    color: tuple[int, ...]


def get_leaf_configs(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the dataset configs in ``config``, without wrappers that concatenate or repeat them."""
    if 'datasets' in config:
        return [leaf for inner in config['datasets'] for leaf in get_leaf_configs(inner)]
    if config.get('type') in ('RepeatDataset', 'UniformClassDataset'):
        return get_leaf_configs(config['dataset'])
    if 'dataset' in config:
        raise InputError(
            f'The dataset wrapper {config.get("type")} would mix the images of different steps: '
            'use the dataset inside it.'
        )
    return [dict(config)]


def get_dataset_class(config: Mapping[str, Any]) -> Any:
    """Return the registered class of a dataset ``config``."""
    type_name = config.get('type')
    cls = DATASETS.get(type_name) if isinstance(type_name, str) else type_name
    if cls is None:
        raise InputError(f'The dataset type {type_name!r} is not registered: check custom_imports.')
    return cls


def reduces_zero_label(config: Mapping[str, Any]) -> bool:
    """Whether the dataset drops mask value 0 and shifts the others down."""
    parameter = inspect.signature(get_dataset_class(config)).parameters.get('reduce_zero_label')
    default = parameter is not None and parameter.default is True
    return bool(config.get('reduce_zero_label', default))


def get_label_mapping(config: Mapping[str, Any]) -> LabelMapping | None:
    """Return the label mapping of a ``MaskFolder`` config; None for any other dataset."""
    if not issubclass(get_dataset_class(config), MaskFolder):
        return None
    return select_config_classes(config)[0]


def collect_class_metadata(
    configs: Iterable[Mapping[str, Any]], known: Mapping[str, ClassMetadata] | None = None
) -> dict[str, ClassMetadata]:
    """Return the metadata of the ``known`` classes, then of those in ``configs``, in order.

    A class keeps its mask value unless an earlier class has it, and then gets the lowest free one.
    """
    metadata = dict(known or {})
    for config in configs:
        if mapping := get_label_mapping(config):
            for name in _select_new_classes(mapping.classes, metadata):
                others = (other for other in mapping.classes if other != name)
                check_distinct_spelling(name, others)
            _add_classes(metadata, {n: mapping.get_value_and_color(n) for n in mapping.classes})
            continue
        cls = get_dataset_class(config)
        names = load_dataset_metainfo(cls, config.get('metainfo')).get('classes')
        if not names:
            raise InputError(f'The dataset {cls.__name__} names no classes: set metainfo.classes.')
        for name in names:
            check_class_name(name, 'metainfo.classes')
        if len(set(names)) < len(names):
            duplicate = max(names, key=list(names).count)
            raise InputError(
                f'The dataset has two classes called {duplicate!r}: rename one in metainfo.'
            )
        default_names = list(cls.METAINFO.get('classes') or names)
        colors = dict(zip(default_names, cls.METAINFO.get('palette', ()), strict=False))
        colors.update(zip(names, (config.get('metainfo') or {}).get('palette', ()), strict=False))
        if unknown := [name for name in names if name not in default_names]:
            raise InputError(
                f'metainfo.classes names {unknown[0]!r}, which {cls.__name__} does not have.'
            )
        first_value = 1 if reduces_zero_label(config) else 0
        requested = {n: (first_value + default_names.index(n), colors.get(n)) for n in names}
        _add_classes(metadata, requested)
    return metadata


def create_numbered_metadata(names: Iterable[str]) -> dict[str, ClassMetadata]:
    """Return metadata in which the mask value of each of ``names`` is its index."""
    metadata: dict[str, ClassMetadata] = {}
    _add_classes(metadata, {name: (value, None) for value, name in enumerate(names)})
    return metadata


def _select_new_classes(names: Collection[str], known: Collection[str]) -> list[str]:
    """Return the ``names`` that are not ``known``. All spellings of the background are one class."""
    background = find_background(names) if find_background(known) else None
    new_names = [name for name in names if name not in known and name != background]
    for name in new_names:
        check_distinct_spelling(name, known)
    return new_names


def _add_classes(
    metadata: dict[str, ClassMetadata], requested: Mapping[str, tuple[int | None, Any]]
) -> None:
    """Add the new classes in ``requested`` to ``metadata``, with their (value, color) if available."""
    used_values = {entry.value for entry in metadata.values()}
    requested = {name: requested[name] for name in _select_new_classes(requested, metadata)}
    background = find_background(requested)
    reserved = used_values | {value for value, _ in requested.values()}
    for name, (value, color) in requested.items():
        if value is None or value in used_values:
            value = next(v for v in itertools.count() if v not in reserved)
            reserved.add(value)
        if color is None:
            hue = len(metadata) * _GOLDEN_SECTION % 1
            brightness = 0 if name == background else 0.95
            color = [255 * channel for channel in colorsys.hsv_to_rgb(hue, 0.75, brightness)]
        metadata[name] = ClassMetadata(value, tuple(int(channel) for channel in color))
