# The recommended recipe for a model whose training images are unavailable. Orthogonal updates need
# those images, so the whole network trains at a low learning rate instead.
_base_ = './mib.py'

method = dict(
    replay=dict(type='PrototypeReplay', strength=0.03, keep_weight=0, apart_weight=0, rereads=False)
)
later_steps = dict(lr_mult=0.04)
