# Cityscapes' 21 annotated cities as domains. A fifth of each city is held out for evaluation.
_base_ = './pipelines.py'

data_root = '{{$MMCSSEG_DATA:data/cityscapes}}'
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
cityscapes_train = dict(
    type='CityscapesDataset',
    data_root=data_root,
    data_prefix=dict(img_path='leftImg8bit/train', seg_map_path='gtFine/train'),
)
cityscapes_val = dict(
    cityscapes_train, data_prefix=dict(img_path='leftImg8bit/val', seg_map_path='gtFine/val')
)
train_dataloader = dict(
    batch_size=24,
    num_workers=12,
    dataset=dict(
        type='ConcatDataset',
        datasets=[
            dict(cityscapes_train, pipeline=train_pipeline),
            dict(cityscapes_val, pipeline=train_pipeline),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=12,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(cityscapes_val, pipeline=test_pipeline),
)
test_dataloader = val_dataloader
scenario = dict(
    domains=[
        'aachen', 'bremen', 'darmstadt', 'erfurt', 'hanover', 'krefeld', 'strasbourg', 'tubingen',
        'weimar', 'bochum', 'cologne', 'dusseldorf', 'hamburg', 'jena', 'monchengladbach',
        'stuttgart', 'ulm', 'zurich', 'frankfurt', 'lindau', 'munster',
    ],
    val_split=0.2,
)  # fmt: skip
