_base_ = [
    '../_base_/models/struct_token_vit_t.py',
    '../_base_/datasets/voc_mini.py',
    '../_base_/methods/mib.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='joint')
model = dict(
    data_preprocessor=dict(size=(256, 256)),
    backbone=dict(
        img_size=256,
        init_cfg=dict(checkpoint='timm://vit_tiny_patch16_224.augreg_in21k_ft_in1k'),
    ),
    decode_head=dict(num_classes=21, token_size=(16, 16)),
    test_cfg=dict(crop_size=(256, 256), stride=(171, 171)),
)
optim_wrapper = dict(
    type='AmpOptimWrapper',
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(decode_head=dict(lr_mult=9))),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=50),
    dict(type='PolyLR', power=1.0, by_epoch=False),
]
train_cfg = dict(by_epoch=False, max_iters=600)
