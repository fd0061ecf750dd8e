"""Metrics and results."""

from .metrics.boundary_f_score import BoundaryFScore
from .metrics.calibration import Calibration
from .metrics.step_iou import StepIoU
from .results import Results

__all__ = ['BoundaryFScore', 'Calibration', 'Results', 'StepIoU']
