_base_ = [
    '../_base_/models/deeplabv3_r18.py',
    '../_base_/datasets/camvid_videos.py',
    '../_base_/schedules/mini.py',
    '../_base_/methods/rcil.py',
    '../_base_/runtime.py',
]

model = dict(decode_head=dict(num_classes=11))
later_steps = dict(max_iters=150)
