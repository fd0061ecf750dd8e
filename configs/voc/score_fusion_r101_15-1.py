_base_ = [
    '../_base_/models/deeplabv3_r101.py',
    '../_base_/datasets/voc.py',
    '../_base_/schedules/published.py',
    '../_base_/methods/score_fusion.py',
    '../_base_/runtime.py',
]

scenario = dict(steps='15-1')
model = dict(type='FusedEncoderDecoder')
scoring = dict(center_crop=512)
