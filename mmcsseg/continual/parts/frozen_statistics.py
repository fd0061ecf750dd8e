"""The part that freezes BatchNorm statistics."""

from mmseg.registry import MODELS

from ..part import Part


@MODELS.register_module()
class FrozenStatistics(Part):
    """Stop updating the running statistics of BatchNorm layers after step 0.

    The few images of a later step all contain the same class, so their statistics are biased.
    """

    provides = ('frozen_statistics',)
    step_0 = None
