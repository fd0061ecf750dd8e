# SYNTHIA lacks terrain, truck and train, so those are ignored in every target too.
_base_ = './deeplabv1_r50_gta.py'

model = dict(decode_head=dict(num_classes=16))
train_dataloader = dict(
    dataset=dict(
        type='SynthiaDataset',
        data_prefix=dict(img_path='synthia/RGB', seg_map_path='synthia/GT/LABELS'),
    )
)
