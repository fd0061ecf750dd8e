# CamVid's videos as domains: two by day, then one at dusk, then another by day.
# Adjacent frames are similar, so each video is split by time. Files are taken in name order.
_base_ = './camvid.py'

train = _base_.train_dataloader.dataset
test = _base_.val_dataloader.dataset
dusk_frames = 62  # The first files of both train and test. Seq05VD, all in test, follows them.
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='ConcatDataset',
        datasets=[
            train,
            dict(train, data_prefix=test.data_prefix, indices=list(range(dusk_frames, 147))),
        ],
    )
)
val_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='ConcatDataset',
        datasets=[
            dict(test, data_prefix=dict(img_path='images/val', seg_map_path='labels/val')),
            dict(test, indices=[*range(dusk_frames), *range(157, 233)]),
        ],
    )
)
test_dataloader = val_dataloader
scenario = dict(
    steps=[dict(domains=['0016E5', '0006R0']), dict(domains='0001TP'), dict(domains='Seq05VD')]
)
