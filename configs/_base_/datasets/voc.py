# PASCAL VOC 2012 with the augmented masks, laid out as mmseg prepares it.
_base_ = './pipelines.py'

data_root = '{{$MMCSSEG_DATA:data/VOCdevkit/VOC2012}}'
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
voc = dict(
    type='PascalVOCDataset',
    data_root=data_root,
    data_prefix=dict(img_path='JPEGImages', seg_map_path='SegmentationClass'),
)
train_dataloader = dict(
    batch_size=24,
    num_workers=12,
    dataset=dict(
        type='ConcatDataset',
        datasets=[
            dict(voc, ann_file='ImageSets/Segmentation/train.txt', pipeline=train_pipeline),
            dict(
                voc,
                ann_file='ImageSets/Segmentation/aug.txt',
                data_prefix=dict(img_path='JPEGImages', seg_map_path='SegmentationClassAug'),
                pipeline=train_pipeline,
            ),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=12,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(voc, ann_file='ImageSets/Segmentation/val.txt', pipeline=test_pipeline),
)
test_dataloader = val_dataloader
