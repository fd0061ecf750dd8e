"""Reading a step's images: the data loader, and no-gradient passes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from logging import Logger
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank, get_world_size
from torch.utils.data import DataLoader, Dataset

from ...compat import get_input_divisor
from ...continual import Learner, PassStage
from ...continual.part import Stage
from ...datasets.dataset_wrappers import StepTrainDataset
from ...datasets.exemplars import ReplayDataset
from ...datasets.samplers import PadCollator, derive_seed
from ...utils.errors import InputError
from ...utils.progress import log_progress
from ..signal_handling import ignore_worker_signals


def group_stages(stages: Iterable[Stage]) -> list[list[Any]]:
    """Group the adjacent stages that one pass can serve. Any other stage is a group of one."""
    groups: list[list[Any]] = []
    previous_key = None
    for stage in stages:
        key = stage.early if isinstance(stage, PassStage) and stage.shareable else None
        if key is None or key != previous_key:
            groups.append([])
        groups[-1].append(stage)
        previous_key = key
    return groups


@dataclass(frozen=True)
class StepReader:
    """Feeds training images to a learner.

    Attributes:
        config: The config's ``train_dataloader``.
        seed: The run's seed.
    """

    learner: Learner
    config: Mapping[str, Any]
    seed: int
    logger: Logger

    def build_loader(
        self, dataset: Dataset, batches: Iterable[list[tuple[int, int]]], collate: PadCollator
    ) -> DataLoader:
        """Return a loader of these batches of (index, augmentation seed)."""
        num_workers = self.config.get('num_workers', 0)
        return DataLoader(
            dataset,
            batch_sampler=batches,  # type: ignore[arg-type]
            collate_fn=collate,
            num_workers=num_workers,
            prefetch_factor=self.config.get('prefetch_factor') if num_workers else None,
            pin_memory=self.learner.device.type == 'cuda' and self.config.get('pin_memory', True),
            worker_init_fn=ignore_worker_signals,
        )

    @torch.no_grad()
    def run_pass(self, stages: Sequence[PassStage], dataset: StepTrainDataset, step: int) -> None:
        """Run one group of :func:`group_stages` on this process's part of the images of ``step``."""
        learner, first = self.learner, stages[0]
        images = ReplayDataset(dataset, first.stored)
        selections = [_select_images(stage, len(dataset)) for stage in stages]
        indices = sorted(set().union(*selections))
        keys = [(index, derive_seed(self.seed, index)) for index in indices]
        batches = [keys[i : i + first.batch_size] for i in range(0, len(keys), first.batch_size)]
        batches = batches[get_rank() :: get_world_size()]
        learner.eval()
        collator = PadCollator(size_divisor=get_input_divisor(learner.model))
        loader = self.build_loader(images, batches, collator)
        with ExitStack() as contexts:
            for stage in stages:
                contexts.enter_context(stage.watching())
            progress = log_progress(loader, self.logger, f'step {step}  reading')
            for data, batch_keys in zip(progress, batches, strict=True):
                inputs, indices = learner.data_preprocessor(data), [i for i, _ in batch_keys]
                batch = learner.forward_for_statistics(**inputs, early=first.early)
                batch = replace(batch, indices=indices, padding=data.get('padding'))
                try:
                    for stage, selection in zip(stages, selections, strict=True):
                        if indices[0] in selection:
                            stage.observe(batch)
                except InputError as error:
                    raise InputError(f'{images.get_path(indices[0])}: {error}') from None
        for stage in stages:
            stage.finish()


def _select_images(stage: PassStage, num_images: int) -> set[int]:
    """Return evenly spaced indices of the step's images, and those of all stored images."""
    count = min(num_images, stage.limit or num_images)
    selected = np.linspace(0, num_images - 1, count).round().astype(int).tolist()
    return {*selected, *range(num_images, num_images + len(stage.stored))}
