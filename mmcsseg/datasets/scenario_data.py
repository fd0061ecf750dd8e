"""Selecting the training and evaluation images of each step."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from mmengine.config import Config

from ..continual import Scenario, parse_scenario
from ..continual.class_names import find_background
from ..utils.errors import InputError
from ..utils.validation import Fraction, Pair, validate_options, validate_value
from .dataset_index import DatasetIndex, MaskFolderIndex, build_dataset_index
from .io.intensity import IntensityRange, is_legacy_meta, select_intensity_range
from .metainfo import ClassMetadata, collect_class_metadata, get_leaf_configs, reduces_zero_label

_SCENARIO_OPTIONS = {
    'steps': Any,
    'order': Sequence[Any] | None,
    'domains': Sequence[str] | None,
    'background': bool | int | str | None,
    'overlapped': bool | Literal[0, 1],
    'val_split': bool | Fraction | None,
}


class SampleRef(NamedTuple):
    """A reference to one image of one dataset."""

    source: DatasetIndex
    sample_index: int

    @property
    def image(self) -> str:
        return self.source.images[self.sample_index]

    def count_pixels(self, name: str) -> int:
        """Return the number of pixels of the class ``name`` in this image."""
        classes, pixels = self.source.classes, self.source.pixels[self.sample_index]
        return int(pixels[classes.index(name)]) if name in classes else 0


class ScenarioData:
    """A config's scenario and its datasets, which are opened when a step's samples are requested.

    Args:
        config: A complete config, as plain data.
        eval_split: ``'val'`` or ``'test'``: the dataloader whose dataset is evaluated.
        strict: Whether the first problem with a file is raised. Otherwise see :attr:`problems`.

    Attributes:
        class_metadata: The mask value and color of each class.
        scenario: The parsed ``scenario``.
        trusts_masks: The config's ``trust_masks``, which disables the checks for implausible masks.
    """

    def __init__(
        self, config: Mapping[str, Any], eval_split: str = 'val', strict: bool = True
    ) -> None:
        options = dict(config.get('scenario') or {})
        if 'steps' not in options:
            raise InputError("The config needs a scenario, such as scenario = dict(steps='15-1').")
        self._config, self._eval_split, self._strict = config, eval_split, strict
        self._entries = options['steps'] if isinstance(options['steps'], list | tuple) else []
        self._sources: dict[str, DatasetIndex] = {}
        self._training_sources: set[DatasetIndex] = set()
        self._checkpoint_meta: Mapping[str, Any] | None = None
        self.trusts_masks = config.get('trust_masks', False)
        validate_value(bool, self.trusts_masks, 'trust_masks')
        self._configured_range = _parse_intensity_range(config.get('intensity_range'))

        known = {name: ClassMetadata(*fields) for name, *fields in options.pop('classes', ())}
        steps = range(0 if known else max(1, len(self._entries)))
        leaves = [leaf for step in steps for leaf in self._get_dataset_configs('train', step)[1]]
        self.class_metadata = known or collect_class_metadata(leaves)
        validate_options(_SCENARIO_OPTIONS, options, 'scenario')
        self._check_label_zero(options.get('background', 'auto'), leaves)
        self.scenario: Scenario = parse_scenario(list(self.class_metadata), **options)

    def use_checkpoint_meta(self, dataset_meta: Mapping[str, Any]) -> None:
        """Read images as the checkpoint with this ``dataset_meta`` does. Call it before opening any."""
        self._checkpoint_meta = dataset_meta

    @property
    def problems(self) -> list[InputError]:
        """What is wrong with the files of the datasets opened so far."""
        return [p for source in self._sources.values() for p in source.find_problems()]

    @property
    def intensity_range(self) -> IntensityRange | None:
        """The range of the config, else of the checkpoint, else of the training images opened so far."""
        statistics = {k: v for s in self._training_sources for k, v in s.intensities.items()}
        return self._configured_range or select_intensity_range(statistics, self._checkpoint_meta)

    @property
    def applied_intensity_ranges(self) -> list[IntensityRange]:
        """The distinct ranges with which the images opened so far are read; normally one or none."""
        sources = [source for source in self._sources.values() if source.intensities]
        return sorted({source.intensity_range for source in sources if source.intensity_range})

    def get_intensity_meta(self) -> dict[str, Any]:
        """Return the entries that record :attr:`intensity_range` in a new checkpoint's ``dataset_meta``."""
        if (intensity_range := self.intensity_range) is None:
            return {} if is_legacy_meta(self._checkpoint_meta) else {'intensity_range': []}
        low, high, is_explicit = intensity_range
        return {'intensity_range': [low, high], 'is_intensity_explicit': is_explicit}

    @property
    def has_eval_data(self) -> bool:
        """Whether the config has a dataloader for evaluation."""
        return bool(self._config.get(f'{self._eval_split}_dataloader'))

    def get_train_samples(self, step: int) -> list[SampleRef]:
        """Return the images that ``step`` trains on."""
        items = [item for item in self._select_step_samples(step) if item not in self._val_samples]
        if not self.trusts_masks:
            check_masks_are_usable(self._open_sources('train', step))
        if not items:
            step_spec = self.scenario.steps[step]
            config_key, _ = self._get_dataset_configs('train', step)
            names = ', '.join(step_spec.domains or step_spec.classes)
            condition = '' if self.scenario.overlapped else ' without a class of a later step'
            raise InputError(
                f'Step {step} has no training images: {config_key} has none '
                f'of {names}{condition}, so change scenario.steps.'
            )
        return items

    def get_eval_samples(self, step: int, required: bool = True) -> list[SampleRef]:
        """Return the images that are evaluated after ``step``.

        These contain a seen class and belong to no later domain. All images of a ``MaskFolder``
        count, since false positives on its empty images matter.

        Args:
            step: The last trained step.
            required: Whether to raise an InputError if there is no such image.
        """
        scenario = self.scenario
        if scenario.val_split:
            earlier = (item for i in range(step + 1) for item in self._select_step_samples(i))
            items = [item for item in dict.fromkeys(earlier) if item in self._val_samples]
        else:
            seen = [name for name in scenario.get_seen_classes(step) if name != scenario.background]
            seen_domains = {None, *(name for s in scenario.steps[: step + 1] for name in s.domains)}
            sources = (s for i in range(step + 1) for s in self._open_sources(self._eval_split, i))
            items = []
            for source in dict.fromkeys(sources):
                keep = source.contains_classes(seen) | isinstance(source, MaskFolderIndex)
                items += self._filter_samples(source, keep, seen_domains)
        if required and not items:
            raise InputError(
                f'Step {step} has no images to evaluate: {self._eval_split}_dataloader.dataset has '
                'none of the classes and domains seen by then.'
            )
        return items

    def _select_step_samples(self, step: int) -> list[SampleRef]:
        scenario, step_spec = self.scenario, self.scenario.steps[step]
        # A step with its own dataset or domains also keeps images that contain only background.
        keeps_all = bool(step_spec.domains or self._get_override('train', step) is not None)
        items = []
        for source in self._open_sources('train', step):
            keep = source.contains_classes(step_spec.classes) | keeps_all
            if not scenario.overlapped:
                keep &= ~source.contains_classes(scenario.get_future_classes(step))
            items += self._filter_samples(source, keep, step_spec.domains)
        return items

    def _filter_samples(
        self, source: DatasetIndex, keep: np.ndarray, domains: Collection[str | None]
    ) -> list[SampleRef]:
        """Return the images that the mask ``keep`` selects, and that are in ``domains`` if it has any."""
        return [
            SampleRef(source, index)
            for index in np.flatnonzero(keep).tolist()
            if not domains or source.get_domain(index, self.scenario.domains) in domains
        ]

    @cached_property
    def _val_samples(self) -> set[SampleRef]:
        """The images of ``val_split``. Each is assigned once, so it is never in both splits."""
        val_samples: set[SampleRef] = set()
        assigned: set[SampleRef] = set()
        val_fraction, domains = self.scenario.val_split, self.scenario.domains
        for step in range(len(self.scenario.steps) if val_fraction else 0):
            groups: dict[str | None, list[SampleRef]] = {}
            for item in self._select_step_samples(step):
                domain = item.source.get_domain(item.sample_index, domains)
                groups.setdefault(domain, []).append(item)
            for group in groups.values():
                train_count = max(1, math.floor(round((1 - val_fraction) * len(group), 6)))
                missing_count = len(group) - train_count - sum(i in val_samples for i in group)
                unassigned = [item for item in group if item not in assigned]
                # The split is part of the protocol, so it does not follow the run's seed.
                shuffled = np.random.RandomState(1).permutation(len(unassigned))
                val_samples.update(unassigned[index] for index in shuffled[: max(0, missing_count)])
                assigned.update(unassigned)
        return val_samples

    def _get_override(self, split: str, step: int) -> dict | None:
        entry = self._entries[step] if step < len(self._entries) else None
        key = 'train' if split == 'train' else 'val'
        return entry.get(key) if isinstance(entry, Mapping) else None

    def _get_dataset_configs(self, split: str, step: int) -> tuple[str, list[dict]]:
        """Return the config key of a step's data, and the dataset configs under it."""
        dataloader = self._config.get(f'{split}_dataloader')
        if not dataloader:
            raise InputError(f'The config has no {split}_dataloader.')
        shared = get_leaf_configs(dataloader['dataset'])
        if not (override := self._get_override(split, step)):
            return f'{split}_dataloader.dataset', shared
        merged = Config(shared[0])
        merged.merge_from_dict(override)
        config_key = f'scenario.steps[{step}].{"train" if split == "train" else "val"}'
        return config_key, get_leaf_configs(merged.to_dict())

    def _open_sources(self, split: str, step: int) -> list[DatasetIndex]:
        config_key, configs = self._get_dataset_configs(split, step)
        new_sources = []
        for config in configs:
            if repr(config) not in self._sources:
                self._sources[repr(config)] = build_dataset_index(config, config_key)
                new_sources.append(self._sources[repr(config)])
        sources = [self._sources[repr(config)] for config in configs]
        self._training_sources.update(sources if split == 'train' else ())
        if new_sources:
            shared_range = self.intensity_range
            for source in self._sources.values():
                source.intensity_range = shared_range or select_intensity_range(
                    source.intensities, self._checkpoint_meta
                )
        for source in new_sources:
            self._check_source(source)
        return sources

    def _check_source(self, source: DatasetIndex) -> None:
        if self._strict and (problems := source.find_problems()):
            suffix = f' ({len(problems) - 1} more files have problems.)' if problems[1:] else ''
            raise InputError(f'{problems[0]}{suffix}')
        # With label 0 dropped, masks that do start at 0 never contain the last class.
        starts_with_background = source.classes[0] == self.scenario.background
        if source.reduces_zero_label and starts_with_background and not source.pixels[:, -1].any():
            raise InputError(_describe_discarded_background(source.config_key))

    def _check_label_zero(self, background: Any, leaves: Sequence[dict]) -> None:
        needs_background = background not in ('auto', None) and background is not False
        has_background = background in self.class_metadata or find_background(self.class_metadata)
        if needs_background and not has_background and any(map(reduces_zero_label, leaves)):
            raise InputError(_describe_discarded_background('train_dataloader.dataset'))


def check_masks_are_usable(sources: Sequence[DatasetIndex]) -> None:
    """Raise an InputError if the masks of ``sources``, a step's training data, are unusable."""
    reasons = [source.describe_unusable_masks() for source in sources]
    has_same_values = all(source.values == sources[0].values for source in sources)
    if all(reasons) and has_same_values and not sources[0].problems:
        raise InputError(
            f'The masks in {Path(sources[0].masks[0]).parent} {reasons[0]}. To train on them as '
            'they are, pass --cfg-options trust_masks=True.'
        )


def _parse_intensity_range(value: Any) -> IntensityRange | None:
    validate_value(Pair[float] | None, value, 'intensity_range')
    if value is not None and value[0] >= value[1]:
        raise InputError(f'intensity_range must be (low, high) with low < high, not {value!r}.')
    return None if value is None else IntensityRange(value[0], value[1], is_explicit=True)


def _describe_discarded_background(config_key: str) -> str:
    return (
        f'{config_key} has reduce_zero_label=True, which discards the mask value 0 that the scenario '
        'needs as its background: set it to False, with the background first in the classes.'
    )
