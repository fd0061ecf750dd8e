# Score fusion with trained cross weights. Its checkpoints keep masks and paths of training images.
_base_ = './score_fusion.py'

method = dict(fit=dict(type='FusionFit'), memory=dict(type='ImageMemory', per_class=10))
