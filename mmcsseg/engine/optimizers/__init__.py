"""Each step's optimizer and schedule."""

from .builder import build_optimizer, get_half_dtype
from .step_schedule import StepSchedule

__all__ = ['StepSchedule', 'build_optimizer', 'get_half_dtype']
