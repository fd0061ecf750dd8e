# RCIL (Zhang et al., CVPR 2022), set for small steps.
_base_ = './mib.py'

method = dict(
    rc_blocks=dict(
        type='RCBlocks', modules=['backbone.layer*.conv2'], first_step=1, keep_function=True
    ),
    cube=dict(type='PooledCubeDistillation', loss_weight=0.1),
)
