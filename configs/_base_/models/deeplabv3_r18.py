_base_ = './deeplabv3_r101.py'

model = dict(
    backbone=dict(depth=18, init_cfg=dict(checkpoint='timm://resnet18.tv_in1k')),
    decode_head=dict(in_channels=512, channels=128, dilations=(1, 3, 6, 9)),
)
