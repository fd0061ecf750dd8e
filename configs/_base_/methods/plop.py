# PLOP (Douillard et al., CVPR 2021), set for small steps.
_base_ = '../continual.py'

method = dict(
    labels=dict(type='PseudoLabels'),
    loss=dict(type='PixelLoss'),
    init=dict(type='BackgroundInit', odds=0.05),
    statistics=dict(type='FrozenStatistics'),
    pod=dict(type='LocalPOD', weight=1e-3, last_weight=5e-5),
)
