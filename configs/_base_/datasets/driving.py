# Real road scenes, for tuning and evaluating a model that was trained on synthetic ones.
data_root = '{{$MMCSSEG_DATA:data}}'
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='PackSegInputs'),
]
shared = dict(data_root=data_root, pipeline=test_pipeline)
domains = dict(
    wilddash=dict(
        shared,
        type='WildDashDataset',
        data_prefix=dict(img_path='wilddash/images', seg_map_path='wilddash/labels'),
    ),
    cityscapes=dict(
        shared,
        type='CityscapesDataset',
        data_prefix=dict(
            img_path='cityscapes/leftImg8bit/val', seg_map_path='cityscapes/gtFine/val'
        ),
    ),
    bdd=dict(
        shared,
        type='BDD19Dataset',
        data_prefix=dict(
            img_path='bdd100k/images/10k/val', seg_map_path='bdd100k/labels/sem_seg/masks/val'
        ),
    ),
    idd=dict(
        shared,
        type='IDDDataset',
        data_prefix=dict(img_path='idd/leftImg8bit/val', seg_map_path='idd/gtFine/val'),
    ),
    mapillary=dict(
        shared,
        type='Mapillary19Dataset',
        data_prefix=dict(
            img_path='mapillary/validation/images', seg_map_path='mapillary/validation/v1.2/labels'
        ),
    ),
)
protocol = dict(tune_on='wilddash', targets=['cityscapes', 'bdd', 'idd', 'mapillary'])
val_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=domains['wilddash'],
)
test_dataloader = val_dataloader
