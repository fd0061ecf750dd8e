# The first of two stages: 80 epochs of the final loss alone, on ordinary crops.
# The paper omits the neck in this stage. Including it lets stage 2 load all of its weights.
_base_ = './deeplabv3plus_r50_cityscapes.py'

model = dict(type='EncoderDecoder')
train_dataloader = dict(sampler=dict(share=0))
train_cfg = dict(max_iters=30_000)
