"""A training command, in a process of its own, that gets a signal at a chosen point."""

import multiprocessing
import os
import resource
import signal
import sys

import torch

from mmcsseg.continual import Learner
from mmcsseg.datasets.dataset_wrappers import StepTrainDataset
from mmcsseg.engine.runner import evaluation_loop
from mmcsseg.utils import files
from mmcsseg_cli import main

# For each point: the function at which to inject the fault in step 1, and the number of that call.
POINTS = {
    'iteration': (Learner, 'train_step', 4),
    'boundary': (Learner, 'stages', 1),
    'pass': (Learner, 'forward_for_statistics', 1),
    'evaluation': (evaluation_loop, '_predict', 3),
    'saving': (files.os, 'fsync', 3),
    'results': (files.os, 'fsync', 4),
}
_CONTEXT = multiprocessing.get_context('forkserver')
_CONTEXT.set_forkserver_preload(['mmcsseg', 'torch._dynamo', 'mmseg.engine', 'mmseg.visualization'])


def run_training(
    config, work_dir, *flags, point=None, signal_number=signal.SIGKILL, max_file_size=None
):
    """Return the exit status. The images that it reads are counted in ``<work_dir>.reads``."""
    command = ['train', str(config), '--work-dir', str(work_dir), *flags]
    process = _CONTEXT.Process(
        target=_run_command, args=(command, point, signal_number, max_file_size)
    )
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def _run_command(command, point, signal_number, max_file_size):
    multiprocessing.set_start_method('fork', force=True)
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    sys.stderr = open(f'{command[3]}.errors', 'w', buffering=1)  # noqa: SIM115
    steps, calls = [], []
    _call_before(Learner, 'begin_step', lambda learner, *_: steps.append(learner.step + 1))
    reads = os.open(f'{command[3]}.reads', os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    _call_before(StepTrainDataset, '__getitem__', lambda *_: os.write(reads, b'.'))

    def inject_fault(*_):
        if steps[-1:] == [1]:
            calls.append(1)
        if len(calls) == POINTS[point][2] and max_file_size:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        elif len(calls) == POINTS[point][2]:
            os.killpg(
                0, signal_number
            )  # As a scheduler or a terminal does: loader workers get it too.

    if point:
        _call_before(*POINTS[point][:2], inject_fault)
    sys.exit(main(command))


def _call_before(owner, name, action):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
