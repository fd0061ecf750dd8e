# The released CSE and SSE models used a learning rate of 2e-5, and 8 times that in the head.
_base_ = './vit_t_ade20k.py'

weights = dict(checkpoint='timm://vit_base_patch16_384.augreg_in21k_ft_in1k')
model = dict(
    backbone=dict(embed_dims=768, num_heads=12, init_cfg=weights),
    decode_head=dict(in_channels=768, channels=768),
)
optim_wrapper = dict(optimizer=dict(lr=1e-5))
