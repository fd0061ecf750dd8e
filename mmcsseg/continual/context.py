"""What a part may read: the current step, and the networks that are being trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from mmengine.model import BaseModel
from torch import Tensor

from ..models.data_preprocessor import BatchPreprocessor
from ..models.utils.feature_extractor import FeatureExtractor
from .scenario import Scenario

if TYPE_CHECKING:
    from torch.amp import GradScaler


@dataclass(frozen=True)
class StoredImage:
    """An exemplar of an earlier step, with that step's labels only.

    Attributes:
        path, digest: The file, and the digest of its content.
        step: The step that the image belongs to.
        classes: The class names of the label values.
        labels: The bytes of a PNG whose values index ``classes``, or are ``ANY_OLD`` or ``IGNORE``.
    """

    path: str
    digest: str
    step: int
    classes: tuple[str, ...]
    labels: Tensor


def _raise_without_runner(*_: Any) -> NoReturn:
    raise RuntimeError('This part reads files, so its StepContext must come from a runner.')


@dataclass(frozen=True)
class StepContext:
    """Everything that is fixed for the duration of one step.

    Attributes:
        index: The step; -1 before the first.
        class_pixels: The pixel count of each class that the step annotates, in its images.
        num_images, epoch_length: The step's images, and the number of full batches in them.
        num_iterations: The length of its gradient stage.
        loss_scaler: During float16 training, the scaler whose factor all gradients carry.
        sample_exemplars: Given a step and a count per class, returns images to store.
        load_weights: Given a path, returns the weights of a checkpoint that has trained this step.
    """

    index: int
    class_pixels: Mapping[str, int] = field(default_factory=dict)
    num_images: int = 1
    epoch_length: int = 1
    num_iterations: int = 1
    loss_scaler: 'GradScaler | None' = None
    sample_exemplars: Callable[[int, int], list[StoredImage]] = _raise_without_runner
    load_weights: Callable[[str], dict[str, Tensor]] = _raise_without_runner


class BaseLearner(BaseModel):
    """The state of a :class:`Learner`, which is what its parts receive. They assign to none of it.

    Attributes:
        model: The student. Its classifier holds the classes seen so far, in the order of learning.
        context: The step being trained, or the last one trained.
        capabilities: The union of the parts' ``provides``.
        half_dtype: The dtype in which the networks run, if not float32. Losses never use it.
        memory_format: The memory format of both networks and of their input.
        has_trained_head: False while the head holds only its random initial values.
    """

    def __init__(
        self, model: Any, scenario: Scenario, capabilities: set[str], half_dtype: torch.dtype | None
    ) -> None:
        super().__init__(data_preprocessor=BatchPreprocessor(model.data_preprocessor))
        self.model = model
        self.scenario = scenario
        self.capabilities = capabilities
        self.half_dtype = half_dtype
        self.context = StepContext(-1)
        self.memory_format = torch.contiguous_format
        self.has_trained_head = False
        # Not a submodule, so that neither DDP nor the optimizer sees the teacher.
        self._teacher: FeatureExtractor | None = None

    @property
    def step(self) -> int:
        """The index of the current step."""
        return self.context.index

    @property
    def teacher(self) -> Any:
        """The previous step's model, folded and frozen; None unless the current step needs it."""
        return None if self._teacher is None else self._teacher.model

    @property
    def num_old(self) -> int:
        """The number of classes before this step."""
        return len(self.scenario.get_seen_classes(self.step - 1))

    @property
    def step_channels(self) -> list[int]:
        """The channels of the classes that this step annotates."""
        seen = self.scenario.get_seen_classes(self.step)
        return [seen.index(name) for name in self.scenario.steps[self.step].classes]

    @property
    def has_background(self) -> bool:
        """Whether channel 0 is a background."""
        return self.scenario.background is not None

    @property
    def frozen_statistics(self) -> bool:
        """Whether batch norms use their running statistics in training."""
        return self.step > 0 and 'frozen_statistics' in self.capabilities

    @property
    def device(self) -> torch.device:
        """The device of the model."""
        return next(self.model.parameters()).device

    def get_stored_images(self) -> list[StoredImage]:
        """Return the exemplars of earlier steps that the method's parts store."""
        raise NotImplementedError
