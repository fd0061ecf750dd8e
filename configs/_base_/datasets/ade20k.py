# ADE20K with its unlabeled pixels as a background class.
_base_ = './pipelines.py'

data_root = '{{$MMCSSEG_DATA:data/ade/ADEChallengeData2016}}'
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
ade = dict(type='ADE20KWithBackground', data_root=data_root)
train_dataloader = dict(
    batch_size=24,
    num_workers=12,
    dataset=dict(
        ade,
        data_prefix=dict(img_path='images/training', seg_map_path='annotations/training'),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=12,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        ade,
        data_prefix=dict(img_path='images/validation', seg_map_path='annotations/validation'),
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
