"""Edge-aware upsampling of low-resolution logits.

Based on pixel-adaptive mask refinement (Araslanov and Roth, CVPR 2020).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_DILATIONS = (1, 3, 6, 12)
_NUM_ITERATIONS = 2
_TEMPERATURE = 0.2


def refine_along_edges(logits: Tensor, image: Tensor) -> Tensor:
    """Upsample logits and average them among nearby pixels of similar color.

    Args:
        logits: (B, N, h, w).
        image: (B, C, H, W) guide image.

    Returns:
        (B, N, H, W) logits.
    """
    distances = [(x - image).abs().mean(1, keepdim=True) for x in _get_neighbors(image)]
    distance = torch.cat(distances, 1)
    affinity = (-distance / (_TEMPERATURE * distance.mean(1, keepdim=True) + 1e-6)).softmax(1)
    logits = F.interpolate(logits, image.shape[2:], mode='bilinear')
    for _ in range(_NUM_ITERATIONS):
        mixed = torch.zeros_like(logits)
        for index, neighbor in enumerate(_get_neighbors(logits)):
            mixed = mixed.addcmul(neighbor, affinity[:, index : index + 1])
        logits = mixed
    return logits


def _get_neighbors(x: Tensor) -> list[Tensor]:
    margin, (height, width) = max(_DILATIONS), x.shape[2:]
    padded = F.pad(x, (margin,) * 4, mode='replicate')
    return [
        padded.narrow(2, margin + dy * dilation, height).narrow(3, margin + dx * dilation, width)
        for dilation in _DILATIONS
        for dy in (-1, 0, 1)
        for dx in (-1, 0, 1)
        if dy or dx
    ]
