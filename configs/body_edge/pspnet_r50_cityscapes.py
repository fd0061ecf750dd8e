_base_ = './deeplabv3plus_r50_cityscapes.py'

context = dict(
    type='PSPHead', in_channels=2048, channels=256, dropout_ratio=0.1, align_corners=True
)
model = dict(neck=dict(context=dict(context, _delete_=True)))
