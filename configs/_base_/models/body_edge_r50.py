# The published arrangement on DeepLabV3+: the neck contains the ASPP, and two convolutions follow.
_base_ = './deeplabv3_r50.py'

model = dict(
    type='BodyEdgeEncoderDecoder',
    backbone=dict(strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4)),
    neck=dict(
        type='BodyEdgeNeck',
        low_channels=256,
        context=dict(
            type='ASPPHead',
            in_channels=2048,
            channels=256,
            dilations=(1, 12, 24, 36),
            align_corners=True,
        ),
        norm_cfg=_base_.norm_cfg,
    ),
    decode_head=dict(
        _delete_=True,
        type='FCNHead',
        in_channels=512,
        channels=256,
        concat_input=False,
        dropout_ratio=0,
        num_classes=19,
        align_corners=True,
        norm_cfg=_base_.norm_cfg,
        loss_decode=dict(type='HardPixelLoss'),
    ),
)
