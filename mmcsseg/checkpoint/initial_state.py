"""The initial state of a run: none, an mmcsseg checkpoint, or a plain mmseg checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..continual import Scenario
from ..continual.scenario import describe_difference
from ..datasets import ScenarioData
from ..models.utils import classifiers
from ..utils.errors import InputError
from .format import Checkpoint
from .safe_loading import read_checkpoint_file, validate_state_dict


@dataclass
class InitialState:
    """A model that has trained ``step``.

    Attributes:
        weights: A state dict for the config's model, or None to initialize it.
        checkpoint: The parsed file, if mmcsseg wrote it.
        origin: What the run first began from; see ``origin.py``.
    """

    step: int = -1
    weights: dict[str, Tensor] | None = None
    checkpoint: Checkpoint | None = None
    origin: dict[str, Any] | None = None

    @property
    def is_inside_step(self) -> bool:
        """Whether ``step`` was interrupted."""
        return self.checkpoint is not None and self.checkpoint.progress is not None

    def configure_reading(self, data: ScenarioData) -> None:
        """Have ``data`` read its images with the intensity range of this model, if it is trained."""
        if self.step >= 0:
            data.use_checkpoint_meta(self.checkpoint.dataset_meta if self.checkpoint else {})


def load_initial_state(
    path: str | Path, model: nn.Module, scenario: Scenario, start_step: int | None
) -> InitialState:
    """Open a checkpoint, and check it against the model and the scenario.

    Args:
        path: The checkpoint file.
        model: The config's model, which is resized to the checkpoint's structure.
        scenario: The run's scenario.
        start_step: The first step to train. By default it follows from the checkpoint; with 0 the
            checkpoint only gives initial weights, whatever it was trained on.
    """
    content = read_checkpoint_file(path)
    weights = content['state_dict']
    if start_step == 0:
        weights = classifiers.reset_class_dependent_weights(model, weights)
        return InitialState(-1, validate_state_dict(model, weights, path))

    checkpoint = Checkpoint.from_content(content, path)
    if checkpoint is None:
        step, classes = _infer_checkpoint_step(content, path, scenario, start_step)
        weights = classifiers.reorder_classes(weights, classes, scenario.classes)
        return InitialState(step, validate_state_dict(model, weights, path))
    if start_step not in (None, checkpoint.step + 1) and checkpoint.progress is None:
        raise InputError(
            f'start_step is {start_step}, but {path} has trained steps 0 to {checkpoint.step}.'
        )
    return create_initial_state(checkpoint, path, model, scenario)


def create_initial_state(
    checkpoint: Checkpoint, path: str | Path, model: nn.Module, scenario: Scenario
) -> InitialState:
    """Like :func:`load_initial_state`, for a checkpoint that is loaded already."""
    weights = checkpoint.get_reordered_weights(scenario, path)
    return InitialState(checkpoint.step, validate_state_dict(model, weights, path), checkpoint)


def get_mmseg_classes(content: dict[str, Any], path: str | Path) -> tuple[int, list[str] | None]:
    """Return the number of classes of a plain mmseg checkpoint, and their names if it has them."""
    outputs = classifiers.find_learned_outputs(content['state_dict'])
    if outputs is None:
        raise InputError(
            f'The checkpoint {path} has no decode_head.conv_seg: to start a backbone from it, name '
            'it in model.backbone.init_cfg.'
        )
    count, meta = len(outputs), content['meta']
    dataset_meta = meta.get('dataset_meta')
    names = dataset_meta.get('classes') if isinstance(dataset_meta, dict) else meta.get('CLASSES')
    is_valid = isinstance(names, list | tuple) and len(names) == count
    return count, [str(name) for name in names] if is_valid else None  # type: ignore[union-attr]


def _infer_checkpoint_step(
    content: dict[str, Any], path: str | Path, scenario: Scenario, start_step: int | None
) -> tuple[int, list[str]]:
    """Return the step whose seen classes a plain mmseg checkpoint has, and each output's class."""
    count, names = get_mmseg_classes(content, path)
    if start_step is not None and not 0 < start_step <= len(scenario.steps):
        raise InputError(
            f'start_step is {start_step}, but the steps are 0 to {len(scenario.steps) - 1}.'
        )
    candidates = range(len(scenario.steps)) if start_step is None else [start_step - 1]
    matches = (index for index in candidates if len(scenario.get_seen_classes(index)) == count)
    step = next(matches, candidates[0])
    seen = scenario.get_seen_classes(step)
    if names is None and len(seen) == count:
        return step, [name for name in scenario.classes if name in seen]
    if names is not None and sorted(names) == sorted(seen):
        return step, names
    difference = f'has {count} classes, not {len(seen)}'
    if names is not None:
        difference = describe_difference(names, seen)
    raise InputError(
        f"The checkpoint {path} is not the scenario's step {step}: it {difference}; to use it only "
        'as initial weights, set start_step=0.'
    )
