# Score fusion (Wu et al., CVPR 2022) for segmentation. It needs model.type='FusedEncoderDecoder'.
_base_ = '../continual.py'

method = dict(branch=dict(type='FusionBranch'), statistics=dict(type='FrozenStatistics'))
later_steps = dict(lr_mult=0.25)
