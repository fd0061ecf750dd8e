# For a trainable network and no stored images: MiB, with orthogonal updates that preserve the old
# classes' features, and STAR's replay at low strength to reduce false positives.
_base_ = './mib.py'

method = dict(
    loss=dict(distill_weight=10),
    replay=dict(type='PrototypeReplay', strength=0.03, keep_weight=0, apart_weight=0),
    updates=dict(type='OrthogonalUpdates'),
)
later_steps = dict(
    optimizer=dict(type='SGD', lr=0.04, momentum=0.9, nesterov=True),
    lr_mult=1,
)
