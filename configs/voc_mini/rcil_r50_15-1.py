_base_ = [
    '../_base_/models/deeplabv3_r50.py',
    '../_base_/datasets/voc_mini.py',
    '../_base_/schedules/mini.py',
    '../_base_/methods/rcil.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='15-1')
train_cfg = dict(max_iters=2000)
train_dataloader = dict(batch_size=16, num_workers=8)
