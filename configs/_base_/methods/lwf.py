# LwF (Li and Hoiem, 2016), set for small steps: fine-tuning that distills the old classes' logits.
_base_ = './finetune.py'

method = dict(loss=dict(distill_weight='auto', unbiased=False))
