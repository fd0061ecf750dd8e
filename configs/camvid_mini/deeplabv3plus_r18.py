# The same base architecture and final loss with mmseg's own decoder in place of the neck.
_base_ = './body_edge_r18.py'

model = dict(
    _delete_=True,
    type='EncoderDecoder',
    data_preprocessor=_base_.model.data_preprocessor,
    backbone=_base_.model.backbone,
    decode_head=dict(
        _base_.model.neck.context,
        type='DepthwiseSeparableASPPHead',
        c1_in_channels=64,
        c1_channels=48,
        dropout_ratio=0,
        num_classes=11,
        norm_cfg=_base_.norm_cfg,
        loss_decode=dict(type='HardPixelLoss'),
    ),
    test_cfg=dict(mode='whole'),
)
