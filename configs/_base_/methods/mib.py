# MiB (Cermelli et al., CVPR 2020), set for small steps.
_base_ = '../continual.py'

method = dict(
    labels=dict(type='UnbiasedLabels'),
    loss=dict(type='PixelLoss', distill_weight='auto', spare_new=True),
    init=dict(type='BackgroundInit', odds=0.05),
    statistics=dict(type='FrozenStatistics'),
)
