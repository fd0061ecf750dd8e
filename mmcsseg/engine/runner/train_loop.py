"""The iterations of one step, and the state from which it resumes."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dist import get_rank
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

from ...checkpoint.format import Checkpoint
from ...continual import Learner
from ...datasets.samplers.seeded_batch_sampler import derive_seed
from ...utils.errors import InputError
from ..progress_logging import ProgressLogger
from ..signal_handling import SignalHandler
from .checkpoint_writer import CheckpointWriter


def check_sampler(config: Mapping[str, Any]) -> None:
    """Reject a sampler that does anything but shuffle, since steps sample their own batches."""
    for key in ('sampler', 'batch_sampler'):
        sampler_type = (config.get(key) or {}).get('type')
        if getattr(sampler_type, '__name__', sampler_type) not in (
            None,
            'InfiniteSampler',
            'DefaultSampler',
        ):
            raise InputError(
                f'train_dataloader.{key} is {sampler_type}, but steps draw their own batches: remove it.'
            )


class StepTrainLoop(BaseLoop):
    """Trains the learner's current step, calling mmengine's hooks as ``IterBasedTrainLoop`` does.

    Args:
        runner: Used only to call the hooks.
        learner: What is trained, after its step transition.
        signals: Tells when to save and stop.
        progress: Receives the losses.
        writer: Saves the checkpoints inside the step.

    Attributes:
        stage_index: The number of the step's stages that are complete.
        iter, max_iters: The completed and the total iterations of its gradient stage.
        optimizer_state: The stored optimizer state, if the step is resumed.
    """

    max_epochs = 1
    epoch = 0

    def __init__(
        self,
        runner: Runner,
        learner: Learner,
        signals: SignalHandler,
        progress: ProgressLogger,
        writer: CheckpointWriter,
    ) -> None:
        super().__init__(runner, None)
        self.learner, self.signals, self.progress, self.writer = learner, signals, progress, writer
        self.stage_index = self.iter = 0
        self.max_iters = learner.context.num_iterations
        self.optimizer_state: dict | None = None
        self._start_time = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time spent on this step, including that before any interruption."""
        return time.monotonic() - self._start_time

    def resume(self, checkpoint: Checkpoint) -> None:
        """Load the state inside a step. The step transition has only given the networks their structure."""
        state = checkpoint.progress
        assert state is not None
        self.learner.model.load_state_dict(state['student'])
        self.learner.load_part_states(checkpoint.parts)
        if self.learner.teacher is not None:
            self.learner.teacher.load_state_dict(state['teacher'])
        self.stage_index, self.iter = state['stage'], state['iteration']
        self.optimizer_state = state['optimiser']
        self._start_time -= state['seconds']

    def complete_stages(self, count: int) -> None:
        """Record that ``count`` more stages are complete."""
        self.stage_index += count

    def run(
        self,
        model: Learner | MMDistributedDataParallel,
        optim_wrapper: OptimWrapper,
        dataloader: DataLoader,
        seed: int,
    ) -> None:
        """Run the gradient stage until it is complete or a signal is pending.

        Args:
            model: The learner, or its DDP wrapper.
            optim_wrapper: The step's optimizer.
            dataloader: The batches of the remaining iterations.
            seed: The step's seed.
        """
        self.dataloader = dataloader
        progress, call_hook, interval = self.progress, self.runner.call_hook, self.writer.interval
        call_hook('before_train')
        model.train()
        progress.restart_clock()
        is_save_due = False
        for batch in dataloader:
            call_hook('before_train_iter', batch_idx=self.iter, data_batch=batch)
            # Dropout and drop-path follow from the iteration, so resuming needs no random state.
            torch.manual_seed(derive_seed(seed, self.iter, get_rank()))
            losses = model.train_step(batch, optim_wrapper=optim_wrapper)
            call_hook('after_train_iter', batch_idx=self.iter, data_batch=batch, outputs=losses)
            self.iter += 1
            progress.add_losses(losses)
            is_last = self.iter == self.max_iters
            # Gradients that are still being accumulated are in no checkpoint.
            is_updated = optim_wrapper.should_update()
            should_stop = is_updated and self.signals.is_pending()
            is_save_due = interval > 0 and (is_save_due or self.iter % interval == 0)
            should_save = should_stop or (is_save_due and is_updated)
            if should_save or is_last or self.iter % progress.interval == 0:
                progress.log_losses(self.learner.step, self.iter, optim_wrapper.optimizer)
            if should_save and not is_last:
                self._save(optim_wrapper.state_dict())
                is_save_due = False
                progress.restart_clock()
            if should_stop:
                break
        call_hook('after_train')
        if self.iter == self.max_iters:
            self.learner.finish_training()
            self.complete_stages(1)
            # Passes and evaluation can then be stopped at any moment, and lose no training.
            self._save(None)

    def _save(self, optimizer_state: dict | None) -> None:
        teacher = self.learner.teacher
        self.writer.save({
            'stage': self.stage_index,
            'iteration': self.iter,
            'seconds': self.seconds,
            'student': self.learner.model.state_dict(),
            'teacher': None if teacher is None else teacher.state_dict(),
            'optimiser': optimizer_state,
        })  # fmt: skip
