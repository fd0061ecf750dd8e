_base_ = './rcil_r101_11-5.py'

scenario = dict(steps='11-1')
later_steps = dict(lr_mult=0.2)
