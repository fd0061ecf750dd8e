"""Keeps a directory's ``classes.json`` consistent with its masks and exported model."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..checkpoint.format import Checkpoint
from ..continual.class_names import is_removed_class
from ..datasets.dataset_wrappers import get_class_metadata
from ..utils import provenance
from ..utils.errors import InputError
from ..utils.outputs import remove_output, resolve_output, write_output


def list_learned_outputs(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Return the entries of ``classes.json``. A removed class's output has the background's name."""
    learned = checkpoint.scenario.get_seen_classes(checkpoint.step)
    names = {value: name for name, value in checkpoint.get_mask_values().items()}
    return [
        {
            'name': names.get(metadata.value, 'unlabelled') if is_removed_class(name) else name,
            'value': metadata.value,
            'output': output,
            'colour': '#{:02x}{:02x}{:02x}'.format(*metadata.color),
        }
        for output, (name, metadata) in enumerate(
            get_class_metadata(checkpoint.dataset_meta).items()
        )
        if name in learned
    ]


class ClassMapping:
    """The output index, mask value and color of each class that a checkpoint has learned.

    Args:
        checkpoint: The model that is described.
        directory: Where ``classes.json`` is written.
        replaced: The files in ``directory`` that the command replaces or deletes.

    Raises:
        InputError: The new mapping would misdescribe an earlier output that is not in ``replaced``.
    """

    def __init__(self, checkpoint: Checkpoint, directory: Path, replaced: Collection[Path]) -> None:
        self.path = resolve_output(directory / provenance.MAPPING_NAME)
        self.classes = list_learned_outputs(checkpoint)
        self._outdated = self._find_outdated_files()
        if kept := {path.name for path in self._outdated} - {path.name for path in replaced}:
            raise InputError(
                f'{directory / min(kept)} is from a model with other classes, which '
                f'{self.path.name} there describes: delete it, or choose another --out.'
            )

    def write(self) -> None:
        """Write ``classes.json``, after deleting the earlier outputs that it would misdescribe."""
        for path, kind in self._outdated.items():
            remove_output(path, kind)
        write_output(self.path, provenance.MAPPING, provenance.format_mapping(self.classes))

    def _find_outdated_files(self) -> dict[Path, provenance.FileKind]:
        if not provenance.MAPPING.recognizes(self.path):
            return {}
        previous, directory = json.loads(self.path.read_bytes()), self.path.parent

        def is_preserved(*keys: str) -> bool:
            rows = [[entry[key] for key in keys] for entry in self.classes]
            return all([entry[key] for key in keys] in rows for entry in previous)

        candidates = {}
        if not is_preserved('name', 'value'):
            candidates = dict.fromkeys(directory.glob('*.png'), provenance.PREDICTED_MASK)
        if not is_preserved('name', 'value', 'output'):
            candidates[directory / 'model.pth'] = provenance.EXPORTED_WEIGHTS
            candidates[directory / 'model.onnx'] = provenance.EXPORTED_GRAPH
        return {path: kind for path, kind in candidates.items() if kind.recognizes(path)}
