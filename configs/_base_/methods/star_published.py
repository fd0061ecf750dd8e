# STAR as its authors ran it on VOC. Later steps use a tenth of step 0's learning rate,
# except in the classifier.
_base_ = './star.py'

method = dict(loss=dict(first_step=0, positive_weight=4))
later_steps = dict(max_epochs=60, min_iters=1, lr_mult=0.1, classifier_lr=0.01)
scoring = dict(center_crop=512)
