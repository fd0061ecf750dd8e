# ILT as the continual segmentation papers ran it on VOC.
_base_ = './lwf_published.py'

method = dict(features=dict(type='FeatureDistillation', weight=100))
