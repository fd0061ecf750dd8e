# One stage, from ImageNet weights: about 175 epochs on 4 GPUs.
_base_ = [
    '../_base_/models/body_edge_r50.py',
    '../_base_/datasets/cityscapes.py',
    '../_base_/runtime.py',
]

custom_imports = dict(imports='mmcsseg')
model = dict(
    data_preprocessor=dict(size=(832, 832), size_divisor=None),
    test_cfg=dict(mode='slide', crop_size=(832, 832), stride=(555, 555)),
)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4))
param_scheduler = [dict(type='PolyLR', power=1.0, by_epoch=False)]
train_cfg = dict(by_epoch=False, max_iters=65_000, val_interval=5_000)
default_hooks = dict(checkpoint=dict(interval=5_000))
val_evaluator = [dict(type='IoUMetric'), dict(type='BoundaryFScore')]
test_evaluator = val_evaluator
