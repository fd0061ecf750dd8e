"""Opening and checking the data of every step, before any of them is trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from logging import Logger
from typing import Any

from torch import Tensor

from ...checkpoint.format import Checkpoint
from ...continual import Scenario, StepContext, StoredImage
from ...datasets import ScenarioData
from ...datasets.dataset_wrappers import StepTrainDataset
from ...datasets.exemplars import sample_exemplars
from ...utils.errors import InputError
from ..optimizers import StepSchedule


@dataclass(frozen=True)
class StepPlan:
    """The context, the training images and the schedule of one step."""

    context: StepContext
    dataset: StepTrainDataset
    schedule: StepSchedule


def plan_step(
    step: int,
    data: ScenarioData,
    config: Mapping[str, Any],
    global_batch: int,
    seed: int,
    logger: Logger,
) -> StepPlan:
    """Select the images of ``step``, and log their number and any class that they lack."""
    scenario, items = data.scenario, data.get_train_samples(step)
    eval_summary = f', {len(data.get_eval_samples(step))} to evaluate' if data.has_eval_data else ''
    logger.info(f'step {step}: {len(items)} training images{eval_summary}')
    for name in scenario.get_new_classes(step):
        if name != scenario.background and not any(item.count_pixels(name) for item in items):
            logger.warning(f'No image of step {step} contains {name}, so it cannot be learned.')

    def sample_step_exemplars(source_step: int, per_class: int) -> list[StoredImage]:
        samples = data.get_train_samples(source_step)
        return sample_exemplars(samples, scenario, source_step, per_class, seed)

    dataset = StepTrainDataset(items, scenario, step)
    schedule = StepSchedule.from_config(config, step)
    epoch_length = max(1, len(items) // global_batch)
    context = StepContext(
        index=step,
        class_pixels=dataset.count_class_pixels(),
        num_images=len(items),
        epoch_length=epoch_length,
        num_iterations=schedule.count_iterations(epoch_length),
        sample_exemplars=sample_step_exemplars,
        load_weights=partial(_load_weights, scenario, step),
    )
    return StepPlan(context, dataset, schedule)


def _load_weights(scenario: Scenario, step: int, path: str) -> dict[str, Tensor]:
    checkpoint = Checkpoint.load(path)
    if checkpoint.step < step or checkpoint.scenario.steps[step] != scenario.steps[step]:
        raise InputError(f"The checkpoint {path} has not trained this scenario's step {step}.")
    return checkpoint.weights
