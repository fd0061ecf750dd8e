"""Renaming and removing the classes of a checkpoint."""

import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..checkpoint.class_editing import edit_classes
from ..inference.loaded_model import LoadedModel
from ..utils.config_loading import ConfigSource
from ..utils.errors import InputError
from ..utils.outputs import check_outputs
from ..utils.provenance import NEW_FILE
from .learn_output import lock_checkpoint


def edit(
    checkpoint: str | Path,
    out: str | Path,
    *,
    rename: Mapping[str, str] | None = None,
    remove: str | Iterable[str] = (),
    config: ConfigSource | None = None,
) -> dict[str, int]:
    """Write a copy of a checkpoint in which classes are renamed or removed.

    Args:
        checkpoint: The model to edit.
        out: The checkpoint to write. It must not exist.
        rename: The new name of each class to rename.
        remove: The classes whose pixels become background, or 255 if the model has no background.
        config: The model's config, if it was trained by mmseg's own runner.

    Returns:
        The mask value of each class of the new model.
    """
    out, removed = Path(out), [remove] if isinstance(remove, str) else list(dict.fromkeys(remove))
    if not (rename or removed):
        raise InputError('There is nothing to edit: pass --rename OLD=NEW or --remove NAME.')
    with lock_checkpoint(out, inputs=[checkpoint, config]):
        check_outputs({out: NEW_FILE})
        original = LoadedModel.open(checkpoint, config).checkpoint
        stored_names = {_normalize_text(name): name for name in original.scenario.classes}

        def find_class(name: str) -> str:
            is_stored = name in original.scenario.classes
            return name if is_stored else stored_names.get(_normalize_text(name), name)

        new_names = {find_class(old): _normalize_text(new) for old, new in (rename or {}).items()}
        edited = edit_classes(original, new_names, list(map(find_class, removed)))
        edited.save(out)
    return edited.get_mask_values()


def _normalize_text(name: str) -> str:
    """Normalize a class name as ``--classes`` does, so that it can be named there."""
    return unicodedata.normalize('NFC', name.strip()) if isinstance(name, str) else name
