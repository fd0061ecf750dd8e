"""Two real processes under torchrun, on gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_weights, load_step_results, make_two_step_config, run_python

from mmcsseg import apis

METHODS_FROM_STEP_0 = ('plop', 'star', 'recommended', 'score_fusion_memory')
METHODS = (*METHODS_FROM_STEP_0, 'closed_form', 'rcil_with_ewf')
CPU_ENVIRONMENT = {**os.environ, 'CUDA_VISIBLE_DEVICES': ''}


def find_free_port():
    with socket.create_server(('127.0.0.1', 0)) as server:
        return str(server.getsockname()[1])


def load_part_state(path, part):
    return torch.load(path, weights_only=True)['parts'][part]['_extra_state']


@pytest.fixture(scope='module')
def distributed_run(shapes_root, rcil_run, tmp_path_factory):
    root = tmp_path_factory.mktemp('ranks')
    for method in METHODS:
        odd_sizes = {f'{split}_dataloader.dataset.indices': 9 for split in ('val', 'test')}
        options = {'train_dataloader.batch_size': 2, **odd_sizes}
        if method in METHODS_FROM_STEP_0:
            options |= {
                'load_from': str(rcil_run[1] / 'step_0.pth'),
                'scenario.steps': [[4, 2, 5], [1, 3]],
            }
        make_two_step_config(str(shapes_root), options, method).dump(root / f'{method}.py')
    process = run_python(
        '-m', 'torch.distributed.run', '--nproc_per_node=2', '--master_addr=127.0.0.1',
        f'--master_port={find_free_port()}', ROOT / 'tests/distributed_worker.py', root,
        env=CPU_ENVIRONMENT, check=False, timeout=300,
    )  # fmt: skip
    assert 'rank 1 fails' in process.stderr, process.stderr[-6000:]
    return root, process


def test_rank_failure_ends_job(distributed_run):
    assert distributed_run[1].returncode != 0


@pytest.mark.parametrize('method', METHODS)
def test_ranks_have_equal_weights_and_count_each_image_once(distributed_run, method):
    work_dir = distributed_run[0] / method
    for step in [1] if method in METHODS_FROM_STEP_0 else [0, 1]:
        first, second = (torch.load(work_dir / f'rank_{rank}_step_{step}.pt') for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    single_process = apis.test(
        distributed_run[0] / f'{method}.py', work_dir / 'step_1.pth', work_dir / 'alone'
    )
    assert single_process['scored_images'] == load_step_results(work_dir)[-1]['scored_images'] == 9
    assert single_process['iou'] == pytest.approx(load_step_results(work_dir)[-1]['iou'], abs=0.05)


@pytest.mark.parametrize(
    ('method', 'part', 'read'),
    [
        ('plop', 'labels:PseudoLabels', lambda s: s['thresholds']),
        (
            'star',
            'replay:PrototypeReplay',
            lambda s: [s['prototypes']['square'], s['fakes'], s['repeats']],
        ),
        # The first trained layer's input comes from frozen ones, whatever the ranks trained.
        ('recommended', 'updates:OrthogonalUpdates', lambda s: next(iter(s['moments'].values()))),
        ('closed_form', 'fit:ClosedForm', lambda s: [s['gram'], s['moments']]),
    ],
)
def test_part_statistics_equal_single_process(distributed_run, tmp_path, method, part, read):
    apis.train(
        distributed_run[0] / f'{method}.py', tmp_path, options={'train_dataloader.batch_size': 4}
    )
    one, two = (
        read(load_part_state(work_dir / 'step_1.pth', part))
        for work_dir in (tmp_path, distributed_run[0] / method)
    )
    torch.testing.assert_close(one, two, rtol=1e-4, atol=1e-6)


def test_signal_to_one_rank_stops_both_resumably(distributed_run):
    assert (distributed_run[0] / 'resumed').exists()
    assert_same_weights(
        distributed_run[0] / 'stopped/step_1.pth', distributed_run[0] / 'rcil_with_ewf/step_1.pth'
    )


def test_self_adaptation_is_independent_of_ranks(distributed_run, tmp_path):
    options = {'adaptation': {'iterations': 2}}
    single_process = apis.test(
        distributed_run[0] / 'plop.py',
        distributed_run[0] / 'plop/step_1.pth',
        tmp_path,
        options=options,
    )
    assert single_process['iou'] == pytest.approx(
        load_step_results(distributed_run[0] / 'adapted', 'test_step_1.json')[0]['iou'], abs=0.05
    )


@pytest.mark.parametrize('launcher', ['dist_train', 'slurm'])
def test_launcher_starts_two_processes(shapes_root, tmp_path, launcher):
    make_two_step_config(str(shapes_root), {'last_step': 0}, 'mib').dump(tmp_path / 'mine.py')
    flags, port = ['--work-dir', tmp_path / 'run'], find_free_port()
    path = os.pathsep.join([str(Path(sys.executable).parent), str(tmp_path), os.environ['PATH']])
    environment = {**CPU_ENVIRONMENT, 'PATH': path, 'PORT': port, 'MASTER_PORT': port}
    if launcher == 'dist_train':
        jobs = [([ROOT / 'tools/dist_train.sh', tmp_path / 'mine.py', '2', *flags], {})]
    else:  # What srun would start, with a stub of its scontrol.
        (tmp_path / 'scontrol').write_text('#!/bin/sh\necho 127.0.0.1\n')
        (tmp_path / 'scontrol').chmod(0o755)
        command = [
            sys.executable,
            ROOT / 'tools/train.py',
            tmp_path / 'mine.py',
            '--launcher',
            'slurm',
            *flags,
        ]
        slurm = {'SLURM_NTASKS': '2', 'SLURM_NODELIST': 'node'}
        jobs = [(command, {**slurm, 'SLURM_PROCID': rank, 'SLURM_LOCALID': rank}) for rank in '01']
    processes = [
        subprocess.Popen(command, env={**environment, **variables}) for command, variables in jobs
    ]
    assert [process.wait(200) for process in processes] == [0] * len(jobs)
    assert 'global batch 8' in (tmp_path / 'run/results.txt').read_text()
