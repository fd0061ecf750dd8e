_base_ = './deeplabv3plus_r50_cityscapes.py'

load_from = 'work_dirs/deeplabv3plus_r50_cityscapes_stage1/iter_30000.pth'
optim_wrapper = dict(optimizer=dict(lr=0.005))
