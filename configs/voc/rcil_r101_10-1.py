_base_ = './rcil_r101_15-1.py'

scenario = dict(steps='10-1')
