# Class-weighted ridge regression on a frozen model: one pass over each step, and no gradients.
# It ignores the schedule, except for the precision that optim_wrapper.type selects.
_base_ = '../continual.py'

method = dict(fit=dict(type='ClosedForm'))
