"""The runner, the step hook and the optimizers."""

from .hooks.incremental_step_hook import IncrementalStepHook
from .progress_logging import DivergedError
from .runner.continual_runner import ContinualRunner
from .signal_handling import Interrupted

__all__ = ['ContinualRunner', 'DivergedError', 'IncrementalStepHook', 'Interrupted']
