# MiB as its authors ran it on VOC 15-1. It needs hundreds of images in each step.
_base_ = './mib.py'

method = dict(loss=dict(distill_weight=100, spare_new=False), init=dict(odds=1.0), statistics=None)
# From step 0's learning rate of 0.02 to 0.001.
later_steps = dict(max_epochs=30, min_iters=1, lr_mult=0.05, classifier_lr=None)
scoring = dict(center_crop=512)
