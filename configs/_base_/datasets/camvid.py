# CamVid at 480x360: images/ and labels/, each with train, val and test.
_base_ = './pipelines.py'

data_root = '{{$MMCSSEG_DATA:data/camvid}}'
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].update(size=256, area=(0.2, 0.7))
test_pipeline[1].scale = (480, 360)
camvid = dict(type='CamVidDataset', data_root=data_root)
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    dataset=dict(
        camvid,
        data_prefix=dict(img_path='images/train', seg_map_path='labels/train'),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        camvid,
        data_prefix=dict(img_path='images/test', seg_map_path='labels/test'),
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
