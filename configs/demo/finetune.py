_base_ = ['../_base_/demo.py', '../_base_/methods/finetune.py']

later_steps = dict(max_iters=200, lr_mult=0.1)
