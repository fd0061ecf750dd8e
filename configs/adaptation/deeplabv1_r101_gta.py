_base_ = './deeplabv1_r50_gta.py'

model = dict(backbone=dict(depth=101, init_cfg=dict(checkpoint='timm://resnet101.tv_in1k')))
