# Each later step also annotates again a base class that resembles one of its new classes.
_base_ = './score_fusion_r18_15-1.py'

scenario = dict(
    steps=[
        list(range(1, 16)),
        ['pottedplant', 'sheep', 'cow'],
        ['sofa', 'train', 'tvmonitor', 'bus'],
    ]
)
