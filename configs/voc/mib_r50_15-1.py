_base_ = [
    '../_base_/models/deeplabv3_r50.py',
    '../_base_/datasets/voc.py',
    '../_base_/schedules/published.py',
    '../_base_/methods/mib_published.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='15-1')
train_cfg = dict(max_epochs=15)
