# Small enough to train from scratch in seconds.
_base_ = './deeplabv3_r18.py'

model = dict(
    backbone=dict(
        base_channels=16,
        stem_channels=16,
        num_stages=2,
        out_indices=(0, 1),
        strides=(1, 1),
        dilations=(1, 2),
        init_cfg=None,
    ),
    decode_head=dict(in_channels=32, in_index=1, channels=32, dilations=(1, 3), num_classes=6),
)
