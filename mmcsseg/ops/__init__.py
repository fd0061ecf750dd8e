"""Tensor operations that do not depend on mmseg."""

from .adaptation import compute_channel_moments, confident_labels, fuse_views, self_adaptive_norm
from .body_edge import balanced_edge_loss, edge_targets, relaxed_body_loss
from .hard_pixels import compute_hard_pixel_weights, compute_pixel_cross_entropies
from .labels import ANY_OLD, IGNORE, MAX_CLASSES, UNSEEN_LOGIT, PixelTargets
from .local_pod import local_pod
from .pixel_loss import pixel_loss, unbiased_cross_entropy, unbiased_distillation
from .pooled_cube import pooled_cube, pooled_cube_channel, pooled_cube_spatial
from .sigmoid_loss import sigmoid_loss
from .warp import flow_warp

__all__ = [
    'ANY_OLD',
    'IGNORE',
    'MAX_CLASSES',
    'UNSEEN_LOGIT',
    'PixelTargets',
    'balanced_edge_loss',
    'compute_channel_moments',
    'compute_hard_pixel_weights',
    'compute_pixel_cross_entropies',
    'confident_labels',
    'edge_targets',
    'flow_warp',
    'fuse_views',
    'local_pod',
    'pixel_loss',
    'pooled_cube',
    'pooled_cube_channel',
    'pooled_cube_spatial',
    'relaxed_body_loss',
    'self_adaptive_norm',
    'sigmoid_loss',
    'unbiased_cross_entropy',
    'unbiased_distillation',
]
