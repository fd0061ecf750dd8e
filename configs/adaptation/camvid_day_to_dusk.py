# For step 0 of this run, which has seen only the day videos.
_base_ = '../camvid_mini/finetune_r18_videos.py'

test = _base_.test
train = dict(test, data_prefix=_base_.train.data_prefix)
domains = dict(
    dusk_train=dict(train, indices=_base_.dusk_frames),
    # Adjacent frames are similar, so every fifth is enough to search on.
    dusk_sample=dict(train, indices=list(range(0, _base_.dusk_frames, 5))),
    dusk_test=dict(test, indices=_base_.dusk_frames),
    dusk_test_sample=dict(test, indices=list(range(0, _base_.dusk_frames, 3))),
)
protocol = dict(
    tune_on='dusk_sample',
    targets=['dusk_test'],
    search=dict(),  # Evaluates the defaults. To tune them, add values such as alpha=[0.1, 0.2, 0.3].
    rows={level: level for level in ('none', 'san', 'views', 'fast', 'full', 'published')},
)
