"""A process that is killed at any point resumes exactly. `make test-full` tries every combination."""

import itertools
import os
import signal

import fault_injection
import pytest
import torch
from helpers import (
    VARIANTS,
    assert_same_weights,
    load_step_results,
    make_two_step_config,
    train_with_callback,
)

from mmcsseg import InputError, apis

METHODS_WITH_PASS = (
    'plop',
    'star',
    'closed_form',
    'score_fusion_memory',
    'rcil_published',
    'rcil_with_ewf',
)


def is_reachable(method, point):
    if point == 'pass':
        return method.startswith(METHODS_WITH_PASS)
    return method != 'closed_form' or point not in ('iteration', 'saving', 'results')


def select_cases():
    if os.environ.get('MMCSSEG_FULL_TESTS'):
        combinations = itertools.product(VARIANTS, fault_injection.POINTS, (0, 2))
        return [case for case in combinations if is_reachable(*case[:2])]
    # The other published files have the same parts as the methods that they are named after.
    methods = [name for name in VARIANTS if 'published' not in name or name == 'rcil_published']
    points = itertools.cycle(fault_injection.POINTS)
    selected = [(method, next(p for p in points if is_reachable(method, p))) for method in methods]
    assert {point for _, point in selected} == set(fault_injection.POINTS)
    return [(*case, 2 * (index % 4 == 0)) for index, case in enumerate(selected)]


@pytest.fixture(scope='module')
def uninterrupted_run(shapes_root, tmp_path_factory):
    """Return a function from a method to its config and the work directory of an uninterrupted run."""
    root = tmp_path_factory.mktemp('uninterrupted')

    def get_run(method):
        if not (root / method).exists():
            options = {'default_hooks.checkpoint.interval': 2, 'train_cfg.max_iters': 2}
            make_two_step_config(str(shapes_root), options, method).dump(root / f'{method}.py')
            assert fault_injection.run_training(root / f'{method}.py', root / method) == 0
        return root / f'{method}.py', root / method

    return get_run


def assert_resumes_to(expected, config, work_dir, *flags):
    assert fault_injection.run_training(config, work_dir, '--resume', *flags) == 0
    assert_same_weights(work_dir / 'step_1.pth', expected / 'step_1.pth')
    assert [s['confusion'] for s in load_step_results(work_dir)] == [
        s['confusion'] for s in load_step_results(expected)
    ]
    assert not list(work_dir.glob('.*partial'))


@pytest.mark.parametrize(('method', 'point', 'workers'), select_cases())
def test_killed_run_resumes_to_same_weights_and_metrics(
    uninterrupted_run, tmp_path, method, point, workers
):
    config, expected = uninterrupted_run(method)
    flags = ('--cfg-options', f'train_dataloader.num_workers={workers}')
    assert (
        fault_injection.run_training(config, tmp_path / 'run', *flags, point=point)
        == -signal.SIGKILL
    )
    assert_resumes_to(expected, config, tmp_path / 'run', *flags)


@pytest.mark.parametrize(
    ('signal_number', 'point', 'workers', 'batches_left'),
    [
        (signal.SIGTERM, 'iteration', 2, 1),
        (signal.SIGINT, 'iteration', 0, 1),
        (signal.SIGTERM, 'evaluation', 0, 0),
    ],
)
def test_signal_saves_checkpoint_and_no_batch_repeats(
    uninterrupted_run, tmp_path, monkeypatch, signal_number, point, workers, batches_left
):
    config, _ = uninterrupted_run('mib')
    # One more iteration, and no regular save that could be mistaken for the signal's.
    flags = ['--cfg-options', 'later_steps.max_iters=5', 'default_hooks.checkpoint.interval=99']
    assert fault_injection.run_training(config, tmp_path / 'whole', *flags) == 0
    flags.append(f'train_dataloader.num_workers={workers}')
    assert (
        fault_injection.run_training(
            config, tmp_path / 'run', *flags, point=point, signal_number=signal_number
        )
        == 128 + signal_number
    )
    assert '--resume' in (tmp_path / 'run.errors').read_text()
    assert_resumes_to(tmp_path / 'whole', config, tmp_path / 'run', *flags)
    assert (tmp_path / 'run.reads').stat().st_size == 4 * batches_left


def test_full_disk_keeps_last_checkpoint(uninterrupted_run, tmp_path):
    config, expected = uninterrupted_run('mib')
    assert (
        fault_injection.run_training(
            config, tmp_path / 'run', point='iteration', max_file_size=50_000
        )
        == 1
    )
    assert (tmp_path / 'run.errors').read_text().startswith('mmcsseg: ')
    assert 'latest.pth' in (tmp_path / 'run.errors').read_text()
    assert torch.load(tmp_path / 'run/latest.pth', weights_only=True)['progress']['iteration'] == 2
    assert_resumes_to(expected, config, tmp_path / 'run')


def test_concurrent_run_cannot_lock_work_dir(uninterrupted_run, tmp_path):
    config, statuses = uninterrupted_run('mib')[0], []

    def start_concurrent_run(runner, batch):
        if not statuses:
            statuses.append(fault_injection.run_training(config, tmp_path / 'run', '--resume'))
            with pytest.raises(InputError, match='Another run is writing'):
                apis.train(config, tmp_path / 'run', resume=True)

    train_with_callback(start_concurrent_run, config, tmp_path / 'run')
    assert statuses == [1] and 'Another run is writing' in (tmp_path / 'run.errors').read_text()
