"""Renaming and removing a checkpoint's classes. No weight changes.

Deleting an output would give its pixels to the second most likely class, which need not be the
background. So a removed class keeps its output, under a reserved name and the background's value.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace

from mmseg.registry import MODELS

from ..continual.class_names import (
    check_class_name,
    check_distinct_spelling,
    find_background,
    format_removed_name,
    is_removed_class,
)
from ..datasets.dataset_wrappers import build_dataset_meta, get_class_metadata
from ..datasets.metainfo import ClassMetadata
from ..ops import IGNORE
from ..utils.errors import InputError
from .format import Checkpoint
from .safe_components import find_registered, format_unregistered


def edit_classes(
    checkpoint: Checkpoint, rename: Mapping[str, str], remove: Collection[str]
) -> Checkpoint:
    """Return ``checkpoint`` with other class names, without metrics or the state to resume a step.

    Args:
        checkpoint: The model, which is not modified.
        rename: The new name of each class to rename.
        remove: The classes to remove, by their old names.
    """
    scenario, metadata = checkpoint.scenario, get_class_metadata(checkpoint.dataset_meta)
    classes = list(checkpoint.get_mask_values())
    background = scenario.background or find_background(classes)
    _check_selection(classes, background, rename, remove)
    reserved = (format_removed_name(number) for number in itertools.count(1))
    unused = (name for name in reserved if name not in metadata)
    new_names = {**rename, **dict(zip(remove, unused, strict=False))}
    _check_new_names(rename, [name for name in metadata if name not in new_names], background)

    if background is None:
        used_values = {
            entry.value for name, entry in metadata.items() if not is_removed_class(name)
        }
        value = next(value for value in itertools.count(IGNORE) if value not in used_values)
        replacement = ClassMetadata(value, (0, 0, 0))
    else:
        replacement = metadata[background]
    metadata = {
        new_names.get(name, name): replacement if name in remove else entry
        for name, entry in metadata.items()
    }
    scenario = scenario.rename_classes(new_names)
    return replace(
        checkpoint,
        dataset_meta=checkpoint.dataset_meta | build_dataset_meta(metadata),
        scenario=scenario,
        results=replace(checkpoint.results, scenario=scenario.to_dict(), colours={}, steps=[]),
        parts={k: _rename_in_part(k, state, new_names) for k, state in checkpoint.parts.items()},
        progress=None,
    )


def _check_selection(
    classes: list[str], background: str | None, rename: Collection[str], remove: Collection[str]
) -> None:
    for name in (*rename, *remove):
        if name not in classes:
            raise InputError(f'The model has no class {name!r}, only {", ".join(classes)}.')
        if name in rename and name in remove:
            raise InputError(f'{name!r} is in both --rename and --remove.')
    if background in remove:
        raise InputError(f'--remove names the background, {background!r}, which cannot be removed.')
    if not set(classes) - {background, *remove}:
        raise InputError('--remove names every class: keep one, or learn a new model.')


def _check_new_names(rename: Mapping[str, str], kept: list[str], background: str | None) -> None:
    taken = list(kept)
    for old_name, name in rename.items():
        check_class_name(name, '--rename')
        if not name or is_removed_class(name):
            raise InputError(f'--rename gives {old_name!r} the empty or reserved name {name!r}.')
        if background not in (None, old_name) and find_background([name]):
            raise InputError(
                f'--rename gives {old_name!r} a name of the background: use --remove {old_name}.'
            )
        if name in taken:
            raise InputError(f'--rename would give two classes the name {name!r}.')
        check_distinct_spelling(name, taken)
        taken.append(name)


def _rename_in_part(key: str, state: dict, new_names: Mapping[str, str]) -> dict:
    if '_extra_state' not in state:
        return state
    type_name = key.rpartition(':')[2]
    if (part_type := find_registered(MODELS, type_name)) is None:
        raise InputError(format_unregistered(type_name))
    return {**state, '_extra_state': part_type.rename_classes(state['_extra_state'], new_names)}
