"""Class statistics and problems of a dataset, without training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmengine.config import ConfigDict
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from ..checkpoint.config_sanitizer import extract_config_entries
from ..compat import strip_scopes
from ..continual import Learner
from ..datasets import ScenarioData
from ..datasets.dataset_index import build_dataset_index
from ..datasets.dataset_wrappers import StepEvalDataset, StepTrainDataset
from ..datasets.io.intensity import IntensityRange, describe_intensity_range, select_intensity_range
from ..datasets.metainfo import collect_class_metadata
from ..datasets.scenario_data import SampleRef, check_masks_are_usable
from ..engine.options import validate_config
from ..evaluation.tables import format_terminal_table
from ..utils.config_loading import ConfigSource, load_config
from ..utils.errors import InputError
from ..utils.validation import convert_errors
from .directory_dataset import Folder


class ClassCount(NamedTuple):
    """The number of a step's training images that contain a class, and of its pixels."""

    step: int
    name: str
    images: int
    pixels: int


@dataclass
class Inspection:
    """The result of :func:`inspect`.

    Attributes:
        images: The number of training images of each step.
        classes: The counts of each class of each step.
        problems: A message for each problem.
        intensity_range: The range for images of more than 8 bits, if there are any.
    """

    images: dict[int, int] = field(default_factory=dict)
    classes: list[ClassCount] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    intensity_range: IntensityRange | None = None

    def __str__(self) -> str:
        rows = [[c.step, c.name, c.images, self.images[c.step], c.pixels] for c in self.classes]
        table = format_terminal_table(['step', 'class', 'images', 'of', 'pixels'], rows)
        summary = f'Problems: {len(self.problems)}' if self.problems else 'No problems.'
        notes = [describe_intensity_range(self.intensity_range)] if self.intensity_range else []
        return '\n'.join([table, *notes, summary, *(f'- {problem}' for problem in self.problems)])

    def _add_step(self, step: int, items: list[SampleRef], names: tuple[str, ...]) -> None:
        self.images[step] = len(items)
        for name in names:
            pixels = [item.count_pixels(name) for item in items]
            self.classes.append(ClassCount(step, name, sum(map(bool, pixels)), sum(pixels)))

    @contextmanager
    def _collect_problem(self) -> Iterator[None]:
        try:
            yield
        except InputError as problem:
            self.problems.append(str(problem))


def inspect(data: Folder | ConfigSource, *, options: Mapping[str, Any] | None = None) -> Inspection:
    """Count the classes in a dataset and validate its files.

    Args:
        data: A :class:`Folder`, or a config, of which every step is inspected.
        options: Config overrides, as for ``train``.

    Returns:
        The counts and the problems.
    """
    init_default_scope('mmseg')
    if isinstance(data, Folder):
        return _inspect_directory(data.build_dataloader_config()['dataset'])
    return _inspect_config(strip_scopes(load_config(data, options)))


def _inspect_directory(dataset_config: Mapping[str, Any]) -> Inspection:
    source = build_dataset_index(dataset_config, '--images')
    source.intensity_range = select_intensity_range(source.intensities)
    problems = source.find_problems()
    result = Inspection(problems=list(map(str, problems)), intensity_range=source.intensity_range)
    items = [SampleRef(source, index) for index in range(len(source.images))]
    result._add_step(0, items, source.classes)
    with result._collect_problem():
        collect_class_metadata([dataset_config])
    with result._collect_problem():
        check_masks_are_usable([source])
    return result


def _inspect_config(config: Mapping[str, Any]) -> Inspection:
    validate_config(config)
    data, result = ScenarioData(config, strict=False), Inspection()
    scenario = data.scenario
    for index, step in enumerate(scenario.steps):
        with result._collect_problem():
            items = data.get_train_samples(index)
            result._add_step(index, items, step.classes)
            dataset = StepTrainDataset(_select_extreme_items(items), scenario, index)
            for item_index in range(len(dataset)):
                dataset[item_index, 0]
        with result._collect_problem():
            items = data.get_eval_samples(index) if data.has_eval_data else []
            for item in _select_extreme_items(items):
                StepEvalDataset([item], scenario, index, data.class_metadata)[0]
    if config.get('model') and config.get('method'):
        with result._collect_problem(), convert_errors('The config has an invalid model'):
            model_config = extract_config_entries(dict(config), 'model')['model']
            Learner(MODELS.build(ConfigDict(model_config)), scenario, config['method'])
    result.intensity_range = data.intensity_range
    absent = [f'No image of step {c.step} has {c.name}.' for c in result.classes if not c.images]
    result.problems = list(dict.fromkeys([*map(str, data.problems), *result.problems])) + absent
    return result


def _select_extreme_items(items: Sequence[SampleRef]) -> list[SampleRef]:
    """Return the smallest and the most elongated readable image, on which transforms fail first."""
    sizes = {item: size for item in items if (size := item.source.sizes.get(item.sample_index))}
    if not sizes:
        return []
    smallest = min(sizes, key=lambda item: min(sizes[item]))
    most_elongated = min(sizes, key=lambda item: min(sizes[item]) / max(sizes[item]))
    return list(dict.fromkeys([smallest, most_elongated]))
