_base_ = './vit_t_ade20k.py'

weights = dict(checkpoint='timm://vit_small_patch16_384.augreg_in21k_ft_in1k')
model = dict(
    backbone=dict(embed_dims=384, num_heads=6, init_cfg=weights),
    decode_head=dict(in_channels=384, channels=384),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(decode_head=dict(lr_mult=8))))
