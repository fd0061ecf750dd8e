# The segmentation part of PASCAL VOC 2007: 422 training images and 210 test images.
_base_ = './pipelines.py'

data_root = '{{$MMCSSEG_DATA:data/VOCdevkit/VOC2007}}'
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].size = 256
test_pipeline[1].scale = (2048, 256)
voc = dict(
    type='PascalVOCDataset',
    data_root=data_root,
    data_prefix=dict(img_path='JPEGImages', seg_map_path='SegmentationClass'),
)
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    dataset=dict(voc, ann_file='ImageSets/Segmentation/trainval.txt', pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(voc, ann_file='ImageSets/Segmentation/test.txt', pipeline=test_pipeline),
)
test_dataloader = val_dataloader
