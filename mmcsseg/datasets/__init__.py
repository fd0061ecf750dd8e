"""Datasets, and their division into steps without copying or rewriting masks."""

from .ade import ADE20KWithBackground
from .camvid import CamVidDataset
from .driving import (
    BDD19Dataset,
    GTADataset,
    IDDDataset,
    Mapillary19Dataset,
    SynthiaDataset,
    WildDashDataset,
)
from .mask_folder import MaskFolder
from .samplers.uniform_class_sampler import UniformClassDataset, UniformClassSampler
from .scenario_data import ScenarioData
from .shapes import ShapesDataset
from .transforms.augmentation import RandomBlurJitterGrey, RandomResizedCropFlip, ResizedCenterCrop

__all__ = [
    'ADE20KWithBackground',
    'BDD19Dataset',
    'CamVidDataset',
    'GTADataset',
    'IDDDataset',
    'Mapillary19Dataset',
    'MaskFolder',
    'RandomBlurJitterGrey',
    'RandomResizedCropFlip',
    'ResizedCenterCrop',
    'ScenarioData',
    'ShapesDataset',
    'SynthiaDataset',
    'UniformClassDataset',
    'UniformClassSampler',
    'WildDashDataset',
]
