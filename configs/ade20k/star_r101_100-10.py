_base_ = [
    '../_base_/models/deeplabv3_r101.py',
    '../_base_/datasets/ade20k.py',
    '../_base_/schedules/published.py',
    '../_base_/methods/star_published.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='100-10', background='background')
model = dict(decode_head=dict(num_classes=151))
method = dict(loss=dict(positive_weight=30))
optim_wrapper = dict(
    optimizer=dict(lr=0.025), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1)))
)
train_cfg = dict(max_epochs=100)
later_steps = dict(max_epochs=100, classifier_lr=0.025)
