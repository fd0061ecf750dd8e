# MiB with EWF, as EWF's authors ran it on VOC.
_base_ = './ewf.py'

method = dict(loss=dict(distill_weight=10, spare_new=False), init=dict(odds=1.0), statistics=None)
later_steps = dict(max_epochs=30, min_iters=1, lr_mult=0.05, classifier_lr=None)
scoring = dict(center_crop=512)
