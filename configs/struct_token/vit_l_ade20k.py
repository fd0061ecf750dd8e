# The released SSE model used 6 times the learning rate in the head.
_base_ = './vit_s_ade20k.py'

weights = dict(checkpoint='timm://vit_large_patch16_384.augreg_in21k_ft_in1k')
model = dict(
    data_preprocessor=dict(size=(640, 640)),
    backbone=dict(img_size=640, embed_dims=1024, num_layers=24, num_heads=16, init_cfg=weights),
    decode_head=dict(in_channels=1024, channels=1024, token_size=(40, 40)),
    test_cfg=dict(crop_size=(640, 640), stride=(426, 426)),
)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].scale = test_pipeline[1].scale = (2560, 640)
train_pipeline[3].crop_size = (640, 640)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
