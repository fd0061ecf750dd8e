"""The targets of the pixel loss, and the reserved label values."""

from dataclasses import dataclass

from torch import Tensor

from .precomputed_gradient import get_accumulation_dtype

IGNORE = 255
"""The pixel adds no cross-entropy."""

ANY_OLD = 254
"""The pixel is not annotated: it belongs to some class learned earlier."""

MAX_CLASSES = 254
"""Labels are stored as uint8, and the two values above are reserved."""

UNSEEN_LOGIT = -1e4
"""The logit of a class that is not learned yet and must never be predicted. It is finite in float16."""


@dataclass(frozen=True)
class PixelTargets:
    """The targets and weights for (B, N, h, w) student logits.

    Attributes:
        size: The (H, W) to which logits are upsampled, bilinearly.
        num_old: The number of leading channels that are old classes.
        labels: (B, H, W), holding class indices, ``ANY_OLD`` or ``IGNORE``. None for no cross-entropy.
        label_weight: The weight of the cross-entropy: a number, or a tensor that broadcasts to
            the labels.
        teacher: (B, num_old, h, w) logits. None for no distillation.
        distill_weight: The weight of the distillation term.
        spare_new: Do not distill at pixels that are labeled with a new class.
        unbiased: Compare the teacher's channel 0 with the student's channel 0 and new classes
            together. Otherwise the student's new classes are left out of its softmax.
        align_corners: As for ``F.interpolate``.
    """

    size: tuple[int, int]
    num_old: int
    labels: Tensor | None = None
    label_weight: Tensor | float = 1.0
    teacher: Tensor | None = None
    distill_weight: float = 1.0
    unbiased: bool = True
    align_corners: bool = False
    spare_new: bool = False

    def expand_label_weight(self, logits: Tensor) -> Tensor:
        """Return ``label_weight`` as a (B, H, W) view, on the device of ``logits``."""
        one = logits.new_ones((), dtype=get_accumulation_dtype(logits))
        return (one * self.label_weight).to(one).expand(len(logits), *self.size)
