_base_ = './rcil_r101_11-5.py'

scenario = dict(steps='1-1')
