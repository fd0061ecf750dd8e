# Cross-entropy on each step's own labels: the lower bound. With steps='joint', the upper bound.
_base_ = '../continual.py'

method = dict(
    labels=dict(type='PlainLabels'),
    loss=dict(type='PixelLoss'),
    statistics=dict(type='FrozenStatistics'),
)
