"""The checkpoint format: an mmseg checkpoint with extra metadata (see docs/checkpoints.md)."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..continual import Scenario
from ..continual.class_names import is_removed_class
from ..evaluation import Results
from ..models.utils.classifiers import reorder_classes
from ..utils.errors import InputError
from ..utils.outputs import open_output
from ..utils.provenance import CHECKPOINT
from .safe_loading import read_checkpoint_file

FORMAT = 1


@dataclass
class Checkpoint:
    """A model after ``step``, or inside it if ``progress`` is set.

    Attributes:
        weights: The state dict of the config's mmseg model, outputs in the scenario's class order.
        dataset_meta: ``classes``, ``palette`` and ``values``, one entry per output.
        scenario, step: The run's scenario, and the index of the step.
        config: The run's whole config.
        results: The run's metrics so far.
        parts: The state of each part of the method.
        progress: The training state that is needed to resume inside the step.
        origin: The checkpoint that the run began from; see :mod:`.origin`.
    """

    weights: dict[str, Tensor]
    dataset_meta: dict[str, list]
    scenario: Scenario
    step: int
    config: dict[str, Any]
    results: Results
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    progress: dict[str, Any] | None = None
    origin: dict[str, Any] | None = None

    def save(self, path: str | Path) -> None:
        """Write the file atomically."""
        metadata = {
            'format': FORMAT,
            'step': self.step,
            'scenario': self.scenario.to_dict(),
            'config': self.config,
            'results': self.results.to_dict(),
            'origin': self.origin,
        }
        content = {
            'meta': {'dataset_meta': self.dataset_meta, 'mmcsseg': metadata},
            'state_dict': {key: value.contiguous() for key, value in self.weights.items()},
            'parts': self.parts,
            'progress': self.progress,
        }
        with open_output(Path(path), CHECKPOINT) as file:
            save_tensors(to_serializable(content), file)

    @classmethod
    def load(cls, path: str | Path) -> 'Checkpoint':
        """Open a checkpoint that mmcsseg wrote."""
        checkpoint = cls.from_content(read_checkpoint_file(path), path)
        if checkpoint is None:
            raise InputError(f'{path} was not written by mmcsseg, so it needs its config.')
        return checkpoint

    @classmethod
    def from_content(cls, content: dict[str, Any], path: str | Path) -> 'Checkpoint | None':
        """Parse the ``content`` of the file ``path``; return None for a plain mmseg checkpoint."""
        metadata = content.get('meta', {}).get('mmcsseg')
        if metadata is None:
            return None
        try:
            if metadata['format'] > FORMAT:
                raise InputError(
                    f'The checkpoint {path} has format {metadata["format"]}, but this mmcsseg '
                    f'reads up to {FORMAT}: upgrade it.'
                )
            return cls(
                weights=content['state_dict'],
                dataset_meta=content['meta']['dataset_meta'],
                scenario=Scenario.from_dict(metadata['scenario']),
                step=metadata['step'],
                config=metadata['config'],
                results=Results.from_dict(metadata['results']),
                parts=content.get('parts') or {},
                progress=content.get('progress'),
                origin=metadata.get('origin'),
            )
        except (KeyError, TypeError) as error:
            raise InputError(
                f'The checkpoint {path} has a damaged description ({error}).'
            ) from error

    def get_mask_values(self) -> dict[str, int]:
        """Return the mask value of each class that is learned and not removed, in output order."""
        learned, meta = self.scenario.get_seen_classes(self.step), self.dataset_meta
        values = zip(meta['classes'], meta['values'], strict=True)
        return {
            name: value for name, value in values if name in learned and not is_removed_class(name)
        }

    def get_reordered_weights(self, scenario: Scenario, path: str | Path) -> dict[str, Tensor]:
        """Return the weights in the class order of ``scenario``, which must match the trained steps."""
        if difference := scenario.find_mismatch(self.scenario, self.step):
            raise InputError(f'The checkpoint {path} belongs to another scenario: {difference}.')
        return reorder_classes(self.weights, self.scenario.classes, scenario.classes)


def save_tensors(content: Any, file: BinaryIO) -> None:
    """Call ``torch.save``, and on a full disk raise the ``OSError`` that it hides."""
    try:
        torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def to_serializable(value: Any) -> Any:
    """Convert ``value`` to types that ``torch.load(weights_only=True)`` accepts, on the CPU."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        return {to_serializable(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_serializable(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | os.PathLike | torch.dtype):
        return ''.join(str(value))
    if hasattr(value, '__name__'):
        return value.__name__
    raise InputError(
        f'A checkpoint holds plain data only, so it cannot hold a {type(value).__name__}.'
    )
