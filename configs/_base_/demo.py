# The settings that the demo's two methods share.
_base_ = [
    './models/deeplabv3_tiny.py',
    './datasets/shapes.py',
    './schedules/mini.py',
    './runtime.py',
]

scenario = dict(steps='3-1')
optim_wrapper = dict(type='OptimWrapper', optimizer=dict(lr=0.05), paramwise_cfg=None)
train_cfg = dict(max_iters=300)
log_level = 'WARNING'
