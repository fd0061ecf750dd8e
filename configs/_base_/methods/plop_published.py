# PLOP as its authors ran it on VOC. It needs hundreds of images in each step.
_base_ = './plop.py'

method = dict(init=dict(odds=1.0), statistics=None, pod=dict(weight=1e-2, last_weight=5e-4))
later_steps = dict(max_epochs=30, min_iters=1, lr_mult=0.05, classifier_lr=None)
scoring = dict(center_crop=512)
