_base_ = [
    '../_base_/models/deeplabv3_r18.py',
    '../_base_/datasets/voc_mini.py',
    '../_base_/schedules/mini.py',
    '../_base_/methods/recommended.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='15-1')
