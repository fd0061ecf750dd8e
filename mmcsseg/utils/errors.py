"""The exception for invalid user input, and the check that mmseg is installed."""

import importlib.util


class InputError(ValueError):
    """A file or option is invalid. The message names it and says how to fix it."""


def require_stack() -> None:
    """Raise an ImportError if mmseg is missing.

    Two distributions provide mmseg and overwrite each other, so mmcsseg depends on neither.
    """
    if importlib.util.find_spec('mmseg') is None:
        raise ImportError(
            'mmcsseg needs mmsegmentation: run `pip install ".[stack]"` in the mmcsseg checkout, '
            'or `pip install onedl-mmsegmentation onedl-mmcv onedl-mmengine timm`.'
        )
