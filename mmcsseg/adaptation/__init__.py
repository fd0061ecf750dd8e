"""Adapting a trained model to one test image."""

from .adapter import SelfAdaptation
from .settings import Adaptation

__all__ = ['Adaptation', 'SelfAdaptation']
