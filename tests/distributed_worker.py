"""What test_distributed.py runs under torchrun: several jobs, and then the failure of one rank."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from mmengine.dist import barrier, get_rank
from mmengine.hooks import Hook
from mmseg.registry import HOOKS

from mmcsseg import apis
from mmcsseg.engine import Interrupted


@HOOKS.register_module()
class RankRecorderHook(Hook):
    stop_at = None

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.rank == 1 and (runner.learner.step, runner.iter) == RankRecorderHook.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def after_step(self, runner):
        path = Path(runner.work_dir) / f'rank_{runner.rank}_step_{runner.learner.step}.pt'
        torch.save(runner.learner.export_state_dict(), path)


def run_training(config, work_dir, **arguments):
    options = {'custom_hooks': [{'type': 'RankRecorderHook'}]}
    apis.train(config, work_dir, launcher='pytorch', options=options, **arguments)


root = Path(sys.argv[1])
for config in sorted(root.glob('*.py')):
    run_training(config, root / config.stem)

RankRecorderHook.stop_at = (1, 1)
try:
    run_training(root / 'rcil_with_ewf.py', root / 'stopped')
except Interrupted:
    RankRecorderHook.stop_at = None
    barrier()
    run_training(root / 'rcil_with_ewf.py', root / 'stopped', resume=True)
    (root / 'resumed').touch()

options = {'adaptation': {'iterations': 2}}
apis.test(
    root / 'plop.py',
    root / 'plop/step_1.pth',
    root / 'adapted',
    options=options,
    launcher='pytorch',
)
barrier()
if get_rank() == 1:
    raise RuntimeError('rank 1 fails')
time.sleep(600)
