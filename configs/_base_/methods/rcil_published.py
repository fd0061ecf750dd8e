# RCIL as its authors ran it on VOC. It needs hundreds of images in each step.
_base_ = './rcil.py'

method = dict(
    loss=dict(distill_weight=100, spare_new=False),
    init=dict(odds=1.0),
    statistics=None,
    rc_blocks=dict(
        modules=['backbone.layer*.conv2', 'decode_head.aspp_modules'],
        first_step=0,
        drop_path=True,
        keep_function=False,
    ),
    cube=dict(
        spatial_weight=1e-2,
        spatial_last_weight=5e-4,
        channel_weight=1e-2,
        channel_last_weight=5e-4,
        loss_weight=1.0,
    ),
)
later_steps = dict(max_epochs=30, min_iters=1, lr_mult=0.05, classifier_lr=None)
scoring = dict(center_crop=512)
