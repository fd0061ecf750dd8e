_base_ = './struct_token_vit_t.py'

model = dict(
    # A linear head has no normalization layer of its own.
    backbone=dict(final_norm=True),
    decode_head=dict(
        _delete_=True,
        type='FCNHead',
        in_channels=192,
        channels=192,
        num_convs=0,
        concat_input=False,
        dropout_ratio=0,
        num_classes=21,
    ),
)
