# For the closed form. DINOv2 was pretrained on 142 million images; an ImageNet ResNet on 1.3 million.
model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(
        type='SegDataPreProcessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size_divisor=1,
    ),
    backbone=dict(type='TimmFeatures', model_name='vit_small_patch14_dinov2.lvd142m'),
    decode_head=dict(
        type='RandomFeatureHead', in_channels=384, in_index=0, follow_edges=True, num_classes=21
    ),
    test_cfg=dict(mode='whole'),
)
