# ILT (Michieli and Zanuttigh, 2019): LwF that also distills the backbone's last feature map.
_base_ = './lwf.py'

method = dict(features=dict(type='FeatureDistillation'))
