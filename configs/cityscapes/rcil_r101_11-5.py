_base_ = [
    '../_base_/models/deeplabv3_r101.py',
    '../_base_/datasets/cityscapes_domains.py',
    '../_base_/schedules/published.py',
    '../_base_/methods/rcil_published.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='11-5')
model = dict(decode_head=dict(num_classes=19))
method = dict(
    loss=dict(distill_weight=0),
    cube=dict(
        spatial_weight=5e-4, spatial_last_weight=1e-4, channel_weight=1e-4, channel_last_weight=0
    ),
)
train_cfg = dict(max_epochs=50)
later_steps = dict(max_epochs=50, lr_mult=0.1)
