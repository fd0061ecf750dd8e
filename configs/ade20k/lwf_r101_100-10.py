_base_ = [
    '../_base_/models/deeplabv3_r101.py',
    '../_base_/datasets/ade20k.py',
    '../_base_/schedules/published.py',
    '../_base_/methods/lwf_published.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='100-10', background='background')
model = dict(decode_head=dict(num_classes=151))
optim_wrapper = dict(optimizer=dict(lr=0.01))
train_cfg = dict(max_epochs=60)
later_steps = dict(max_epochs=60, lr_mult=0.1)
