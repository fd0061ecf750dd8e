"""Complete runs, and their compatibility with mmseg's own tools."""

import json
import math
import shutil
from pathlib import Path

import mmseg
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    InjectedError,
    assert_same_weights,
    compute_iou,
    load_masks,
    load_step_results,
    load_weights,
    make_failing_callback,
    make_three_step_config,
    run_python,
    train_with_callback,
)
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.engine import DivergedError
from mmcsseg.models import RCConv

MMSEG_TOOLS = Path(mmseg.__file__).parent / '.mim/tools'
PUBLISHED = {
    'method.statistics': None,
    'method.rc_blocks.first_step': 0,
    'method.rc_blocks.keep_function': False,
    'method.rc_blocks.modules': ['backbone.layer*.conv2', 'decode_head.aspp_modules'],
}


def test_results_describe_every_step(rcil_run):
    _, work_dir = rcil_run
    results = json.loads((work_dir / 'results.json').read_text())
    assert (results['seed'], results['global_batch']) == (42, 4)
    assert results['versions']['torch'] == torch.__version__
    first, second, last = results['steps']
    assert list(last['iou']) == ['background', 'pentagon', 'square', 'hexagon', 'disc', 'triangle']
    assert last['old'] == pytest.approx(np.mean([last['iou'][name] for name in first['iou']]))
    assert last['new'] == pytest.approx((last['iou']['disc'] + last['iou']['triangle']) / 2)
    drops = [
        max(first['iou'].get(name, 0), iou) - last['iou'][name]
        for name, iou in second['iou'].items()
    ]
    assert last['forgetting'] == pytest.approx(np.mean(drops))
    assert f'{last["all"]:.1f}' in (work_dir / 'results.txt').read_text()


@pytest.mark.parametrize('step', [0, 2])
def test_mmseg_inference_predicts_dataset_values(rcil_run, shapes_root, step):
    config, work_dir = rcil_run
    model = init_model(apis.load_config(config), str(work_dir / f'step_{step}.pth'), 'cpu')
    assert not any(isinstance(module, RCConv) for module in model.modules())
    paths = sorted(shapes_root.glob('val/images/*'))
    predicted = np.stack([inference_model(model, str(path)).pred_sem_seg.data[0] for path in paths])
    targets = load_masks(shapes_root / 'val/masks')
    learned_values = [0, 4, 2, 5, 1, 3][: 4 + step]
    assert set(np.unique(predicted)) == set(learned_values)
    for value in learned_values[:4]:
        assert (predicted[targets == value] == value).mean() > 0.5
    if step == 2:
        assert load_step_results(work_dir)[2]['iou'][
            model.dataset_meta['classes'][4]
        ] == pytest.approx(100 * compute_iou(predicted, targets, 4), abs=0.1)


def test_both_test_tools_reproduce_metrics(rcil_run, tmp_path):
    _, work_dir = rcil_run
    arguments = [work_dir / 'config.py', work_dir / 'step_1.pth', '--work-dir', tmp_path]
    run_python(ROOT / 'tools/test.py', *arguments)
    assert (
        load_step_results(tmp_path, 'test_step_1.json')[0]['iou']
        == load_step_results(work_dir)[1]['iou']
    )
    output = run_python(
        MMSEG_TOOLS / 'test.py', *arguments, '--cfg-options', 'log_level=INFO'
    ).stdout
    assert float(output.split('continual/mIoU: ')[1].split()[0]) == pytest.approx(
        load_step_results(work_dir)[1]['all'], abs=0.05
    )


def test_test_supports_mmseg_flags(rcil_run, tmp_path):
    config, work_dir = rcil_run
    arguments = (config, work_dir / 'step_1.pth', tmp_path)
    count = apis.test(*arguments, out=tmp_path / 'masks', show_dir=tmp_path / 'drawn')[
        'scored_images'
    ]
    assert (
        len(list(tmp_path.glob('masks/*.png')))
        == len(list(tmp_path.glob('drawn/**/*.png')))
        == count
    )
    flips = [{'type': 'RandomFlip', 'prob': prob} for prob in (0.0, 1.0)]
    views = {
        'type': 'TestTimeAug',
        'transforms': [flips, [{'type': 'LoadAnnotations'}], [{'type': 'PackSegInputs'}]],
    }
    metrics = apis.test(
        *arguments, tta=True, options={'tta_pipeline': [{'type': 'LoadImageFromFile'}, views]}
    )
    assert 0 < abs(metrics['continual/mIoU'] - load_step_results(work_dir)[1]['all']) < 10


def test_mmseg_train_tool_runs_continual_config(shapes_root, tmp_path, monkeypatch):
    monkeypatch.setenv('MMCSSEG_DATA', str(shapes_root))
    run_python(
        MMSEG_TOOLS / 'train.py', ROOT / 'configs/demo/rcil.py', '--work-dir', tmp_path, '--amp',
        '--cfg-options', 'train_cfg.max_iters=2', 'later_steps.max_iters=2',
    )  # fmt: skip
    assert len(load_step_results(tmp_path)) == 3


def test_hook_rejects_plain_runner(shapes_root, tmp_path):
    config = make_three_step_config(
        shapes_root, {'work_dir': str(tmp_path), 'train_dataloader.sampler.type': 'InfiniteSampler'}
    )
    with pytest.raises(InputError, match='ContinualRunner'):
        Runner.from_cfg(config).train()


def test_center_crop_evaluates_cropped_masks(rcil_run, tmp_path):
    config, work_dir = rcil_run
    metrics = apis.test(
        config, work_dir / 'step_2.pth', tmp_path, options={'scoring.center_crop': 40}
    )
    assert sum(sum(row.values()) for row in metrics['confusion'].values()) == 10 * 40 * 40

    # The crop resizes the shorter side to 40, so it equals a plain resize of these square images.
    loading = [{'type': 'LoadImageFromFile'}, {'type': 'LoadAnnotations'}]
    pipeline = [*loading, {'type': 'ResizedCenterCrop', 'size': 40}, {'type': 'PackSegInputs'}]
    options = {'test_dataloader.dataset.pipeline': pipeline}
    expected = apis.test(config, work_dir / 'step_2.pth', tmp_path / 'pipeline', options=options)
    assert metrics['confusion'] == expected['confusion']


@pytest.mark.parametrize(
    ('options', 'step', 'iteration'),
    [
        (PUBLISHED, 0, 3),
        (PUBLISHED, 1, 0),
        (PUBLISHED, 2, 3),
        ({'train_dataloader.num_workers': 2, 'model.decode_head.dropout_ratio': 0.3}, 1, 3),
        ({'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.dtype': 'bfloat16'}, 2, 3),
    ],
)
def test_resumed_run_equals_uninterrupted_run(shapes_root, tmp_path, options, step, iteration):
    config = make_three_step_config(
        shapes_root,
        {**options, 'default_hooks.checkpoint.interval': 2, 'randomness.deterministic': True},
    )
    apis.train(config, tmp_path / 'uninterrupted', options={'train_dataloader.num_workers': 0})

    with pytest.raises(InjectedError):
        train_with_callback(make_failing_callback(step, iteration), config, tmp_path / 'resumed')
    if iteration:
        assert (
            torch.load(tmp_path / 'resumed/latest.pth', weights_only=True)['progress']['iteration']
            == 2
        )
    repeated = []
    train_with_callback(
        lambda r, _: repeated.append((r.learner.step, r.iter)),
        config,
        tmp_path / 'resumed',
        resume=True,
    )
    assert repeated[0] == (step, iteration // 2 * 2)
    assert_same_weights(tmp_path / 'resumed/step_2.pth', tmp_path / 'uninterrupted/step_2.pth')
    assert [e['iou'] for e in load_step_results(tmp_path / 'resumed')] == [
        e['iou'] for e in load_step_results(tmp_path / 'uninterrupted')
    ]
    assert sorted(p.name for p in (tmp_path / 'resumed').glob('*.pth')) == [
        f'step_{i}.pth' for i in range(3)
    ]


def test_run_from_checkpoint_equals_full_run(shapes_root, tmp_path):
    config = make_three_step_config(shapes_root, PUBLISHED)
    apis.train(config, tmp_path / 'whole')
    apis.train(config, tmp_path / 'rest', options={'load_from': str(tmp_path / 'whole/step_1.pth')})
    assert_same_weights(tmp_path / 'rest/step_2.pth', tmp_path / 'whole/step_2.pth')
    assert len(load_step_results(tmp_path / 'rest')) == 3


@pytest.mark.parametrize('method', ['finetune', 'mib', 'rcil'])
def test_step_0_is_shared_by_other_methods_and_orders(rcil_run, shapes_root, tmp_path, method):
    _, work_dir = rcil_run
    options = {'scenario.steps': [[2, 4, 5], [3, 1]], 'load_from': str(work_dir / 'step_0.pth')}
    apis.train(make_three_step_config(shapes_root, options, method), tmp_path)
    assert load_step_results(tmp_path)[0]['all'] == pytest.approx(
        load_step_results(work_dir)[0]['all']
    )
    assert [entry['step'] for entry in load_step_results(tmp_path)] == [0, 1]


def test_mmseg_checkpoint_is_step_0_without_old_data(mmseg_checkpoint_dir, shapes_root, tmp_path):
    """Its classes are in an order of its own, and step 1 has a directory with other mask values."""
    shutil.copytree(shapes_root / 'train', tmp_path / 'new/train')
    for path in tmp_path.glob('new/train/masks/*'):
        Image.fromarray((np.asarray(Image.open(path)) == 3).astype(np.uint8)).save(path)
    dataset = {
        'type': 'BaseSegDataset',
        'data_root': str(tmp_path / 'new'),
        'metainfo': {'classes': ('background', 'triangle')},
    }
    options = {
        'scenario.steps': [['disc', 'square'], {'classes': ['triangle'], 'train': dataset}],
        'train_dataloader.dataset.data_root': str(tmp_path / 'deleted'),
        'load_from': str(mmseg_checkpoint_dir / 'model.pth'),
    }
    labels = []
    train_with_callback(
        lambda _, batch: labels.append(batch['labels']),
        make_three_step_config(shapes_root, options),
        tmp_path / 'run',
    )
    assert torch.cat(labels).unique().tolist() == [0, 3]
    first, second = load_step_results(tmp_path / 'run')
    assert min(first['iou']['disc'], first['iou']['square']) > 20 and 'triangle' in second['iou']

    options['scenario.steps'][0] = ['disc', 'pentagon']
    with pytest.raises(InputError, match=r'has square, .* lacks pentagon'):
        apis.train(make_three_step_config(shapes_root, options), tmp_path / 'other')


def test_domain_steps_report_each_domain(shapes_root, tmp_path):
    shutil.copytree(shapes_root, tmp_path / 'data')
    for path in list(tmp_path.glob('data/*/*/*')):
        path.rename(path.with_name(['day_', 'dusk_'][int(path.stem) % 2] + path.name))
    apis.train(
        make_three_step_config(
            tmp_path / 'data', {'scenario.steps': '1-1', 'scenario.domains': ['day', 'dusk']}
        ),
        tmp_path / 'run',
    )
    first, second = load_step_results(tmp_path / 'run')
    assert (first['scored_images'], second['scored_images']) == (5, 10)
    assert second['domains'] == {'day': second['old'], 'dusk': second['new']}


@pytest.mark.parametrize('batch_size', [1, 64])
def test_train_accepts_any_batch_size(shapes_root, tmp_path, batch_size):
    apis.train(
        make_three_step_config(
            shapes_root, {**PUBLISHED, 'train_dataloader.batch_size': batch_size}
        ),
        tmp_path,
    )
    before, after = (
        load_weights(tmp_path / f'step_{i}.pth')['backbone.conv1.weight'] for i in (1, 2)
    )
    assert after.isfinite().all() and not torch.equal(before, after)


def test_non_finite_loss_stops_run_and_keeps_checkpoint(shapes_root, tmp_path):
    def inject_inf_weights(runner, batch):
        if (runner.learner.step, runner.iter) == (1, 2):
            runner.learner.model.backbone.conv1.weight.data.fill_(math.inf)

    with pytest.raises(DivergedError, match='step 1'):
        train_with_callback(
            inject_inf_weights,
            make_three_step_config(shapes_root, {'default_hooks.checkpoint.interval': 1}),
            tmp_path,
        )
    assert all(value.isfinite().all() for value in load_weights(tmp_path / 'latest.pth').values())
    assert len(load_step_results(tmp_path)) == 1


def test_log_shows_progress_and_warns_of_collapse(rcil_run, shapes_root, tmp_path):
    config, work_dir = rcil_run
    options = {
        'scenario': config.scenario, 'load_from': str(work_dir / 'step_1.pth'), 'log_level': 'INFO',
        'later_steps.max_iters': 60, 'later_steps.lr_mult': 0.3,
    }  # fmt: skip
    apis.train(make_three_step_config(shapes_root, options, 'finetune'), tmp_path)
    log = next(tmp_path.glob('*/*.log')).read_text()
    assert 'iter 50/60' in log and 'left 0:00:' in log and 'Old classes collapsed in step 2' in log


@pytest.mark.cuda
@pytest.mark.parametrize('dtype', ['bfloat16', 'float16'])
def test_amp_keeps_networks_on_gpu(shapes_root, tmp_path, dtype):
    def assert_on_gpu(runner, batch):
        networks = [runner.learner.model, runner.learner.teacher or runner.learner.model]
        assert all(value.is_cuda for network in networks for value in network.state_dict().values())

    train_with_callback(
        assert_on_gpu,
        make_three_step_config(shapes_root, {**PUBLISHED, 'optim_wrapper.dtype': dtype}),
        tmp_path,
        amp=True,
    )
    assert not any(value.is_cuda for value in load_weights(tmp_path / 'step_2.pth').values())
