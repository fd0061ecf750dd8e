_base_ = './finetune_r18_15-1.py'

scenario = dict(steps='joint')
