"""Builds a checkpoint's model and its input pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.dataset import Compose
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS
from torch import Tensor

from ..checkpoint.format import Checkpoint
from ..checkpoint.mmseg_checkpoint import load_any_checkpoint
from ..checkpoint.safe_loading import validate_state_dict
from ..datasets.dataset_wrappers import convert_to_input
from ..datasets.io.intensity import (
    IntensityRange,
    describe_intensity_range,
    find_intensity_mismatches,
    select_intensity_range,
)
from ..datasets.transforms.loading import LoadImage, get_image_loader
from ..utils.config_loading import ConfigSource
from ..utils.errors import InputError


@dataclass
class LoadedModel:
    """A checkpoint with its model config, its test pipeline and its model, in eval mode on the CPU."""

    checkpoint: Checkpoint
    config: dict[str, Any]
    test_pipeline: list[dict]
    model: Any
    _logged_range: IntensityRange | None = None

    @classmethod
    def open(cls, path: str | Path, config: ConfigSource | None = None) -> 'LoadedModel':
        """Load the checkpoint at ``path``. An mmseg checkpoint also needs its ``config``."""
        checkpoint, entries = load_any_checkpoint(path, config, 'model', 'test_pipeline')
        init_default_scope('mmseg')
        model = revert_sync_batchnorm(MODELS.build(ConfigDict(entries['model'])))
        model.load_state_dict(validate_state_dict(model, checkpoint.weights, path))
        model.eval()
        return cls(checkpoint, entries['model'], entries['test_pipeline'] or [], model)

    @cached_property
    def _transforms(self) -> Compose:
        return Compose(get_transforms(self.test_pipeline))

    def build_loader(self, paths: Sequence[Path]) -> tuple[LoadImage, dict[Path, InputError]]:
        """Build the image loader with which the model was evaluated.

        Args:
            paths: The images to load. They determine the intensity range if the checkpoint has none.

        Returns:
            The loader, and an error for each image that does not fit its intensity range.
        """
        config = get_image_loader(self.test_pipeline)
        statistics = LoadImage(config).measure_intensities(paths)
        intensity_range = select_intensity_range(statistics, self.checkpoint.dataset_meta)
        if not statistics or intensity_range is None:
            return LoadImage(config), {}
        if intensity_range != self._logged_range:
            MMLogger.get_current_instance().info(describe_intensity_range(intensity_range))
            self._logged_range = intensity_range
        mismatches = find_intensity_mismatches(statistics, intensity_range)
        return LoadImage(config, intensity_range), mismatches

    def prepare(self, sample: dict[str, Any]) -> Tensor:
        """Apply the test-time transforms to a loaded ``sample``, and return its (C, H, W) image."""
        image = convert_to_input(self._transforms(dict(sample))['img'])
        return torch.from_numpy(np.ascontiguousarray(image)).permute(2, 0, 1)


def get_transforms(pipeline: Sequence[dict] | None) -> list[dict]:
    """Return a pipeline's transforms without those that load and pack."""
    return [t for t in pipeline or () if not str(t['type']).startswith(('Load', 'Pack'))]


def wrap_pipeline(pipeline: Sequence[dict] | None, training: bool) -> list[dict]:
    """Return a pipeline's transforms between its image loader and mmseg's standard packing."""
    image, transforms = get_image_loader(pipeline), get_transforms(pipeline)
    mask, pack = {'type': 'LoadAnnotations'}, {'type': 'PackSegInputs'}
    return [image, mask, *transforms, pack] if training else [image, *transforms, mask, pack]
