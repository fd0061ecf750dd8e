# About 120 epochs on one GPU. From a Cityscapes model (load_from), the paper's learning rate is 0.001.
_base_ = './deeplabv3plus_r50_cityscapes.py'

data_root = '{{$MMCSSEG_DATA:data/camvid}}'
model = dict(
    data_preprocessor=dict(size=(360, 360)),
    decode_head=dict(num_classes=11),
    test_cfg=dict(_delete_=True, mode='whole'),
)
train_pipeline = _base_.train_pipeline
train_pipeline[2].scale = (480, 360)
train_pipeline[3].crop_size = (360, 360)
camvid = dict(type='CamVidDataset', data_root=data_root)
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        partial_tiles=True,
        dataset=dict(
            camvid,
            data_prefix=dict(img_path='images/train', seg_map_path='labels/train'),
            pipeline=train_pipeline,
        ),
    ),
)
val_dataloader = dict(
    dataset=dict(camvid, data_prefix=dict(img_path='images/val', seg_map_path='labels/val'))
)
test_dataloader = dict(
    dataset=dict(camvid, data_prefix=dict(img_path='images/test', seg_map_path='labels/test'))
)
train_cfg = dict(max_iters=5_500, val_interval=500)
