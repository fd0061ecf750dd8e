# Short enough for a CPU. ContinualRunner supports bfloat16 there, unlike mmengine's Runner.
_base_ = [
    '../_base_/models/body_edge_r50.py',
    '../_base_/datasets/camvid.py',
    '../_base_/schedules/mini.py',
    '../_base_/methods/finetune.py',
    '../_base_/runtime.py',
]

model = dict(
    backbone=dict(
        depth=18,
        strides=(1, 2, 2, 1),
        dilations=(1, 1, 1, 2),
        init_cfg=dict(checkpoint='timm://resnet18.tv_in1k'),
    ),
    neck=dict(low_channels=64, context=dict(in_channels=512, channels=64, dilations=(1, 3, 6, 9))),
    decode_head=dict(in_channels=128, channels=64, num_classes=11),
    supervision=dict(channels=64),
)
scenario = dict(steps='joint')
train_cfg = dict(max_iters=900)
val_evaluator = dict(type='BoundaryFScore')
test_evaluator = val_evaluator
