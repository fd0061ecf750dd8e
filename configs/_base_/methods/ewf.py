# MiB with EWF (Xiao et al., CVPR 2023), set for small steps.
_base_ = './mib.py'

method = dict(fusion=dict(type='WeightFusion'))
# The fusion reverts most of the update, so the learning rate can be higher.
later_steps = dict(lr_mult=0.1)
