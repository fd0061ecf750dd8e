_base_ = './rcil_r101_100-50.py'

scenario = dict(steps='50-50')
