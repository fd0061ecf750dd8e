_base_ = './deeplabv3plus_r50_cityscapes.py'

context = dict(type='FCNHead', in_channels=2048, channels=256, num_convs=1, concat_input=False)
model = dict(neck=dict(context=dict(context, _delete_=True)))
