model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(
        type='SegDataPreProcessor',
        # The pretrained ViTs' normalization. Most released StructToken models used ImageNet's.
        mean=[127.5] * 3,
        std=[127.5] * 3,
        bgr_to_rgb=True,
        size=(512, 512),
    ),
    backbone=dict(
        type='VisionTransformer',
        img_size=512,
        embed_dims=192,
        num_layers=12,
        num_heads=3,
        patch_bias=True,
        drop_path_rate=0.1,
        norm_cfg=dict(type='LN', eps=1e-6),
        interpolate_mode='bicubic',
        init_cfg=dict(
            type='Pretrained', checkpoint='timm://vit_tiny_patch16_384.augreg_in21k_ft_in1k'
        ),
    ),
    decode_head=dict(
        type='StructTokenHead',
        in_channels=192,
        channels=192,
        num_classes=150,
        variant='pwe',
        token_size=(32, 32),
    ),
    # Test at the crop size: the tokens are tied to positions, and attention depends on the size.
    test_cfg=dict(mode='slide', crop_size=(512, 512), stride=(341, 341)),
)
