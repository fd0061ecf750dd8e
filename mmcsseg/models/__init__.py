"""Registered backbones, necks, heads, losses and segmentors."""

from .backbones.timm_features import TimmFeatures
from .decode_heads.random_feature_head import RandomFeatureHead
from .decode_heads.struct_token_head import StructTokenHead
from .layers.rc_conv import RCConv
from .layers.san import SaN, use_san
from .layers.score_fusion import ScoreFusion
from .losses.body_edge_loss import BodyEdgeLoss
from .losses.hard_pixel_loss import HardPixelLoss
from .losses.pixel_cross_entropy import PixelCrossEntropy
from .losses.pooled_cube_loss import PooledCubeLoss
from .necks.body_edge_neck import BodyEdgeNeck, BodyGeneration, EdgePreservation
from .segmentors.body_edge_encoder_decoder import BodyEdgeEncoderDecoder
from .segmentors.fused_encoder_decoder import FusedEncoderDecoder
from .utils import pretrained
from .utils.growable import Growable, select_rows

__all__ = [
    'BodyEdgeEncoderDecoder',
    'BodyEdgeLoss',
    'BodyEdgeNeck',
    'BodyGeneration',
    'EdgePreservation',
    'FusedEncoderDecoder',
    'Growable',
    'HardPixelLoss',
    'PixelCrossEntropy',
    'PooledCubeLoss',
    'RCConv',
    'RandomFeatureHead',
    'SaN',
    'ScoreFusion',
    'StructTokenHead',
    'TimmFeatures',
    'pretrained',
    'select_rows',
    'use_san',
]
