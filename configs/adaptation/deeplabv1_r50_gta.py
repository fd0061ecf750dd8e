# Self-adaptation's source model: an ordinary network, trained only on synthetic scenes.
_base_ = [
    '../_base_/models/deeplabv3_r50.py',
    '../_base_/datasets/driving.py',
    '../_base_/methods/finetune.py',
    '../_base_/runtime.py',
]

model = dict(
    backbone=dict(
        strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4), contract_dilation=True, multi_grid=(1, 4, 4)
    ),
    decode_head=dict(
        _delete_=True,
        type='FCNHead',
        in_channels=2048,
        channels=2048,
        num_convs=0,
        concat_input=False,
        dropout_ratio=0,
        align_corners=True,
        num_classes=19,
        loss_decode=dict(type='CrossEntropyLoss', avg_non_ignore=True),
    ),
)
scenario = dict(steps='joint')
train_dataloader = dict(
    batch_size=4,
    num_workers=8,
    dataset=dict(
        type='GTADataset',
        data_root=_base_.data_root,
        data_prefix=dict(img_path='gta/images/train', seg_map_path='gta/labels/train'),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(type='RandomResizedCropFlip', size=512, area=(0.08, 1.0)),
            dict(type='RandomBlurJitterGrey'),
            dict(type='PackSegInputs'),
        ],
    ),
)
optim_wrapper = dict(
    type='OptimWrapper', optimizer=dict(type='SGD', lr=5e-3, momentum=0.9, weight_decay=1e-4)
)
param_scheduler = [dict(type='PolyLR', power=0.9, by_epoch=False)]
train_cfg = dict(by_epoch=True, max_epochs=50)
protocol = dict(
    rows={
        'no adaptation': 'none',
        'SaN': 'san',
        'SaN + views': 'views',
        'full': 'full',
        'published': 'published',
    }
)
