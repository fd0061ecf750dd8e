"""The parts of the built-in methods."""

from .background_init import BackgroundInit
from .closed_form import ClosedForm
from .distillation import Distillation, FeatureDistillation, LocalPOD, PooledCubeDistillation
from .frozen_statistics import FrozenStatistics
from .labels import PlainLabels, PseudoLabels, UnbiasedLabels
from .losses import PixelLoss, SigmoidLoss
from .memory import ImageMemory
from .orthogonal_updates import OrthogonalUpdates
from .prototypes import PrototypeReplay
from .rc_blocks import RCBlocks
from .score_fusion import FusionBranch, FusionFit
from .weight_fusion import WeightFusion

__all__ = [
    'BackgroundInit',
    'ClosedForm',
    'Distillation',
    'FeatureDistillation',
    'FrozenStatistics',
    'FusionBranch',
    'FusionFit',
    'ImageMemory',
    'LocalPOD',
    'OrthogonalUpdates',
    'PixelLoss',
    'PlainLabels',
    'PooledCubeDistillation',
    'PrototypeReplay',
    'PseudoLabels',
    'RCBlocks',
    'SigmoidLoss',
    'UnbiasedLabels',
    'WeightFusion',
]
