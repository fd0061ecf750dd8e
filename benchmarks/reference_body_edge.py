"""A direct implementation of the neck's targets, computed on the host, and losses."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from .reference_rcil import upsample


def compute_relaxed_targets(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """(K + 1, H, W) planes, from nine shifted copies of one (H, W) mask."""
    labels = np.where(labels == 255, num_classes, labels)
    planes = np.zeros((*labels.shape, num_classes + 1), bool)
    for y, x in np.ndindex(3, 3):
        planes |= np.eye(num_classes + 1, dtype=bool)[
            ndimage.shift(labels, (y - 1, x - 1), cval=num_classes)
        ]
    return planes.transpose(2, 0, 1)


def compute_edge_targets(planes: np.ndarray) -> np.ndarray:
    """(1, H, W), from two distance transforms of each class's plane."""
    edges = np.zeros(planes.shape[1:], bool)
    for plane in np.pad(planes[:-1], ((0, 0), (1, 1), (1, 1))):
        if plane.any():
            distance = ndimage.distance_transform_edt(plane) + ndimage.distance_transform_edt(
                ~plane
            )
            edges |= distance[1:-1, 1:-1] <= 2
    return edges[None]


def hard_pixel_loss(logits: Tensor, labels: Tensor, min_kept: int) -> Tensor:
    """Select the hard pixels with a full sort."""
    valid = labels != 255
    probabilities = logits.detach().softmax(1).gather(1, (labels * valid)[:, None])[:, 0]
    if valid.sum() >= min_kept:
        threshold = max(0.7, probabilities[valid].sort().values[min_kept - 1].item())
        labels = labels.masked_fill(probabilities > threshold, 255)
    return F.cross_entropy(logits, labels, ignore_index=255)


def body_loss(logits: Tensor, planes: Tensor) -> Tensor:
    """From (B, K + 1, H, W) relaxed targets."""
    present = planes[:, :-1]
    class_fractions = present.sum((2, 3), keepdim=True) / planes.sum((1, 2, 3), keepdim=True)
    sizes = present.sum(1)
    weights = (present * (2 - class_fractions)).sum(1) / sizes.clamp_min(1)
    inside = (logits.softmax(1) * present).sum(1).masked_fill(sizes == 0, 1)
    return ((-inside.log() * weights).sum((1, 2)) / ((sizes > 0).sum((1, 2)) + 1)).mean()


def total_loss(logits: Tensor, body: Tensor, edge: Tensor, labels: Tensor) -> Tensor:
    """All four terms, from logits before upsampling."""
    planes = [compute_relaxed_targets(mask, logits.shape[1]) for mask in labels.cpu().numpy()]
    relaxed, edges = (
        torch.from_numpy(np.stack(arrays)).to(logits)
        for arrays in (planes, [compute_edge_targets(image_planes) for image_planes in planes])
    )
    logits, body, edge = (upsample(x, labels.shape[1:], True) for x in (logits, body, edge))
    edge_fraction, scale = edges.mean(), labels.numel() / 832**2
    balance = (1 - edge_fraction) * edges + edge_fraction * (1 - edges)
    on_edges = labels.masked_fill(edge[:, 0].sigmoid() <= 0.8, 255)
    return (
        hard_pixel_loss(logits, labels, round(10_000 * scale))
        + body_loss(body, relaxed)
        + 20 * F.binary_cross_entropy_with_logits(edge, edges, balance)
        + hard_pixel_loss(logits, on_edges, round(5_000 * scale))
    )
