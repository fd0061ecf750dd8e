_base_ = [
    '../_base_/models/dinov2_small.py',
    '../_base_/datasets/voc_mini.py',
    '../_base_/schedules/mini.py',
    '../_base_/methods/closed_form.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='15-1')

# Whole images, unaugmented, at one scale for fitting and for evaluation.
resize = dict(type='Resize', scale=(1512, 378), keep_ratio=True)
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    resize,
    dict(type='PackSegInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    resize,
    dict(type='LoadAnnotations'),
    dict(type='PackSegInputs'),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
