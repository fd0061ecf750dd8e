# LwF as the continual segmentation papers ran it on VOC. It needs hundreds of images in each step.
_base_ = './lwf.py'

method = dict(loss=dict(distill_weight=100), statistics=None)
later_steps = dict(max_epochs=30, min_iters=1, lr_mult=0.05, classifier_lr=None)
scoring = dict(center_crop=512)
