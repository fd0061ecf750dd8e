"""Samplers and batch collation."""

from .collate import PadCollator
from .seeded_batch_sampler import SeededBatchSampler, derive_seed

__all__ = ['PadCollator', 'SeededBatchSampler', 'derive_seed']
