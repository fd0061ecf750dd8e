"""The default scales of the views, from the image size and the model's training size."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..utils.config_loading import iterate_dicts
from ..utils.validation import NonNegativeFloat, Pair, PositiveFloat, validate_value
from .settings import Adaptation

# Views smaller than the image blur boundaries and lose thin objects, so the scales go upward.
_RELATIVE_SCALES = (1.0, 1.25, 1.5)
_MIN_BASE_SCALE = 0.75


def compute_default_scales(image_size: Sequence[int], settings: Adaptation) -> list[float]:
    """Compute the scales to use if ``settings.scales`` is None.

    Args:
        image_size: The height and width of the image.
        settings: Gives ``train_size``, and ``max_size``, which limits the largest view.

    Returns:
        Ascending scales. The first brings the image toward ``train_size``, but never enlarges it.
    """
    max_base_size = math.sqrt(math.prod(settings.max_size)) / max(_RELATIVE_SCALES)
    base_size = min(settings.train_size or math.inf, max_base_size)
    base_scale = min(max(base_size / math.sqrt(math.prod(image_size)), _MIN_BASE_SCALE), 1.0)
    return [base_scale * scale for scale in _RELATIVE_SCALES]


def infer_train_size(config: Mapping[str, Any]) -> float | None:
    """Infer the typical size of a whole image after the resizing in the training pipeline.

    Args:
        config: A config with a ``train_dataloader`` or a ``train_pipeline``.

    Returns:
        The geometric mean of height and width in pixels, or None if no known transform resizes.
    """
    for transform in iterate_dicts([config.get('train_dataloader'), config.get('train_pipeline')]):
        if transform.get('type') == 'RandomResizedCropFlip':
            size, area = transform.get('size'), transform.get('area', (0.5, 1.0))
            validate_value(PositiveFloat, size, 'RandomResizedCropFlip.size')
            validate_value(Pair[NonNegativeFloat], area, 'RandomResizedCropFlip.area')
            # A box larger than the image is drawn again.
            return float(size / np.sqrt(np.clip(area, 0.01, 1).mean()))
        if transform.get('type') in ('RandomResize', 'Resize') and transform.get('scale'):
            return statistics.geometric_mean(np.ravel(transform['scale']))
    return None
