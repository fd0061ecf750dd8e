"""The scenario, the learner, and the parts that methods consist of."""

from . import parts
from .context import BaseLearner, StepContext, StoredImage
from .learner import Learner
from .part import Batch, GradientStage, Outputs, Part, PassStage
from .scenario import Scenario, Step, parse_scenario

__all__ = [
    'BaseLearner',
    'Batch',
    'GradientStage',
    'Learner',
    'Outputs',
    'Part',
    'PassStage',
    'Scenario',
    'Step',
    'StepContext',
    'StoredImage',
    'parse_scenario',
    'parts',
]
