"""Saving a learner's checkpoints in a work directory."""

from dataclasses import dataclass
from typing import Any

import torch
from mmengine.dist import is_main_process
from torch import Tensor

from ...checkpoint.format import Checkpoint
from ...continual import Learner
from ...datasets import ScenarioData
from ...datasets.dataset_wrappers import build_dataset_meta
from ...evaluation import Results
from ..progress_logging import DivergedError
from .work_dir import WorkDir


@dataclass(frozen=True)
class CheckpointWriter:
    """Writes checkpoints on the main process. The other fields are those of :class:`Checkpoint`.

    Attributes:
        interval: The iterations between checkpoints inside a step; none if not positive.
    """

    learner: Learner
    data: ScenarioData
    directory: WorkDir
    interval: int
    config: dict[str, Any]
    results: Results
    origin: dict[str, Any] | None

    def export_weights(self) -> dict[str, Tensor]:
        """Return the state dict for the config's model; raise ``DivergedError`` if it is not finite."""
        weights = self.learner.export_state_dict()
        if not torch.stack([value.isfinite().all() for value in weights.values()]).all():
            raise DivergedError(
                f'The weights are not finite in step {self.learner.step}: lower the learning rate. '
                f'The checkpoints in {self.directory.path} are from before that.'
            )
        return weights

    def save(self, progress: dict[str, Any] | None = None) -> None:
        """Write the step's final checkpoint, or with ``progress`` the one to resume from."""
        weights, learner = self.export_weights(), self.learner
        if not is_main_process():
            return
        meta = build_dataset_meta(self.data.class_metadata) | self.data.get_intensity_meta()
        checkpoint = Checkpoint(
            weights=weights,
            dataset_meta=meta,
            scenario=learner.scenario,
            step=learner.step,
            config=self.config,
            results=self.results,
            parts=learner.get_part_states(),
            progress=progress,
            origin=self.origin,
        )
        path = self.directory.latest if progress else self.directory.get_step_path(learner.step)
        checkpoint.save(path)
