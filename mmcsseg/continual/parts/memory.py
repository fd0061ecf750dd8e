"""The part that stores exemplar images of each step."""

from collections.abc import Mapping
from typing import Any

from mmseg.registry import MODELS

from ...utils.errors import InputError
from ...utils.files import compute_file_digest
from ...utils.validation import PositiveInt
from ..class_names import replace_names
from ..context import BaseLearner, StoredImage
from ..part import Part


@MODELS.register_module()
class ImageMemory(Part):
    """Store the path and the mask of some images of each step in checkpoints, for later steps to read.

    A method has this part only on request, because the images may be private.

    Args:
        per_class: The number of images to sample, with the run's seed, for each class of a step.
    """

    provides = ('memory',)
    requires = ('replay',)
    step_0 = None
    remembered = ('steps',)

    def __init__(self, per_class: PositiveInt = 10) -> None:
        super().__init__()
        self.per_class = per_class
        self.steps: list[list[dict[str, Any]]] = []

    def get_stored_images(self) -> list[StoredImage]:
        return [StoredImage(**image) for images in self.steps for image in images]

    def before_step(self, learner: BaseLearner) -> None:
        # The earlier steps may be of a run that stored nothing.
        self._sample_missing_steps(learner, learner.step)
        for image in self.get_stored_images():
            try:
                problem = 'has changed' if compute_file_digest(image.path) != image.digest else None
            except OSError:
                problem = 'is missing'
            if problem:
                raise InputError(
                    f'The stored image {image.path} of step {image.step} {problem}: restore it, or '
                    'continue without a memory by setting that part to None.'
                )

    def after_step(self, learner: BaseLearner) -> None:
        # Step 0 stores nothing, so that runs with other memories, or none, can start from it.
        if learner.step:
            self._sample_missing_steps(learner, learner.step + 1)

    def facts(self, learner: BaseLearner) -> dict[str, Any]:
        return {'stored_images': len({image.path for image in self.get_stored_images()})}

    @classmethod
    def rename_classes(cls, state: Any, new_names: Mapping[str, str]) -> Any:
        def rename_labels(image: dict[str, Any]) -> dict[str, Any]:
            return {**image, 'classes': replace_names(image['classes'], new_names)}

        return {'steps': [list(map(rename_labels, images)) for images in state['steps']]}

    def _sample_missing_steps(self, learner: BaseLearner, num_steps: int) -> None:
        for step in range(len(self.steps), num_steps):
            images = learner.context.sample_exemplars(step, self.per_class)
            self.steps.append([vars(image) for image in images])
