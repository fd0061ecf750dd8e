# STAR (Chen et al., NeurIPS 2023), set for small steps and for a step 0 that any method may share.
_base_ = '../continual.py'

method = dict(
    loss=dict(type='SigmoidLoss', first_step=1),
    replay=dict(type='PrototypeReplay'),
    statistics=dict(type='FrozenStatistics'),
)
later_steps = dict(lr_mult=0.1, classifier_lr=0.05)
