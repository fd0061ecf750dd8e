# The published recipe, with two images for each of 8 GPUs. Change model.decode_head.variant for CSE or SSE.
_base_ = [
    '../_base_/models/struct_token_vit_t.py',
    '../_base_/datasets/ade20k.py',
    '../_base_/runtime.py',
]

custom_imports = dict(imports='mmcsseg')
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='RandomResize', scale=(2048, 512), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type='RandomCrop', crop_size=(512, 512), cat_max_ratio=0.75),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PhotoMetricDistortion'),
    dict(type='PackSegInputs'),
]
# mmseg's 150 classes, with no background.
train_dataloader = dict(
    batch_size=2,
    num_workers=4,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(type='ADE20KDataset', pipeline=train_pipeline),
)
val_dataloader = dict(num_workers=4, dataset=dict(type='ADE20KDataset'))
test_dataloader = val_dataloader
optim_wrapper = dict(
    # As in the released runs, weight decay also applies to the norm layers and the tokens.
    optimizer=dict(type='AdamW', lr=2e-5, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(decode_head=dict(lr_mult=9))),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=1e-6, by_epoch=False, end=1500),
    dict(type='PolyLR', power=1.0, by_epoch=False, begin=1500),
]
train_cfg = dict(by_epoch=False, max_iters=160_000, val_interval=16_000)
default_hooks = dict(checkpoint=dict(interval=16_000))
