_base_ = './deeplabv3_r101.py'

model = dict(backbone=dict(depth=50, init_cfg=dict(checkpoint='timm://resnet50.tv_in1k')))
