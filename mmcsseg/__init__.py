"""Continual segmentation for mmsegmentation. Importing the package registers its parts."""

from .utils.errors import InputError, require_stack
from .version import __version__

require_stack()

# The workarounds must be in place before mmseg's models are imported.
from . import compat  # noqa: E402, I001
from . import adaptation, apis, continual, convert, datasets, engine, evaluation, models, ops  # noqa: E402

__all__ = [
    'InputError',
    '__version__',
    'adaptation',
    'apis',
    'compat',
    'continual',
    'convert',
    'datasets',
    'engine',
    'evaluation',
    'models',
    'ops',
]
