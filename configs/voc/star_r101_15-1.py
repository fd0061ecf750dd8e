_base_ = [
    '../_base_/models/deeplabv3_r101.py',
    '../_base_/datasets/voc.py',
    '../_base_/schedules/published.py',
    '../_base_/methods/star_published.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='15-1')
optim_wrapper = dict(
    optimizer=dict(lr=0.01), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1)))
)
train_cfg = dict(max_epochs=60)
