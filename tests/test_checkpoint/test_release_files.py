"""Files written by release 0.3.0 still load, through the public API alone."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, compute_iou, load_masks, load_weights
from torch.utils._pytree import tree_map_only

from mmcsseg import InputError, apis

FINISHED_RUNS = ['rcil', 'recommended', 'score_fusion', 'struct_token', 'closed_form']
INTERRUPTED_RUN = 'plop_ewf_interrupted'
HEXAGON_VALUE = 5


@pytest.fixture(scope='module')
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp('release')
    shutil.unpack_archive(ROOT / 'tests/data/release_0.3.0.tar.xz', directory, filter='data')
    return directory


@pytest.fixture(autouse=True)
def enter_release_directory(release_directory, monkeypatch):
    """The stored configs and the image memory hold relative paths."""
    monkeypatch.chdir(release_directory)


@pytest.fixture(scope='module')
def get_resumed_work_dir(tmp_path_factory):
    @functools.cache
    def resume_copy(run_name):
        work_dir = shutil.copytree(run_name, tmp_path_factory.mktemp('resumed') / run_name)
        resume_run(work_dir)
        return work_dir

    return resume_copy


def resume_run(work_dir):
    """Train to the end of the interrupted step, or else of the next one."""
    last_step = 1 if work_dir.name == INTERRUPTED_RUN else 2
    apis.train(work_dir / 'config.py', work_dir, resume=True, options={'last_step': last_step})


def find_last_checkpoint(directory):
    return max(Path(directory).glob('*.pth'))


def load_step_results(work_dir):
    return json.loads(Path(work_dir, 'results.json').read_text())['steps']


def predict_masks(checkpoint, output_directory):
    apis.predict(checkpoint, 'shapes/val/images', output_directory)
    return load_masks(output_directory)


@pytest.mark.parametrize('run_name', [*FINISHED_RUNS, INTERRUPTED_RUN, 'learn'])
def test_predict_reproduces_released_masks(run_name, tmp_path):
    expected_directory = Path('predictions', run_name)
    # Predicting into a copy also shows that the release's outputs are recognized as replaceable.
    output_directory = shutil.copytree(expected_directory, tmp_path / 'masks')
    for path in sorted(output_directory.glob('*.png'))[1:]:
        path.unlink()
    masks = predict_masks(find_last_checkpoint(run_name), output_directory)
    assert (masks == load_masks(expected_directory)).mean() > 0.999
    actual_classes, expected_classes = (
        json.loads((directory / 'classes.json').read_text())
        for directory in (output_directory, expected_directory)
    )
    assert actual_classes == expected_classes


@pytest.mark.parametrize('run_name', [*FINISHED_RUNS, INTERRUPTED_RUN])
def test_train_resumes_released_work_dir(run_name, get_resumed_work_dir):
    stored_steps = load_step_results(run_name)
    *previous_steps, new_step = load_step_results(get_resumed_work_dir(run_name))
    for actual, expected in zip(previous_steps, stored_steps, strict=True):
        # Thumbnails are named after the image's absolute path, which differs here.
        assert all(actual[key] == expected[key] for key in expected.keys() - {'samples'})
    assert new_step['new'] > 15
    assert new_step['all'] > stored_steps[-1]['all'] - 20


@pytest.mark.parametrize('run_name', [*FINISHED_RUNS, 'learn'])
def test_learn_extends_released_checkpoint(run_name, tmp_path):
    dataset = apis.Folder(
        'shapes/train/images', 'shapes/train/masks', {HEXAGON_VALUE: 'hexagon'}, others='background'
    )
    options = {'later_steps.max_iters': 50, 'later_steps.lr_mult': 0.3}
    apis.learn(
        dataset, tmp_path / 'model.pth', start=find_last_checkpoint(run_name), options=options
    )
    masks = predict_masks(tmp_path / 'model.pth', tmp_path / 'masks')
    targets, old_masks = (
        load_masks(Path('shapes/val/masks')),
        load_masks(Path('predictions', run_name)),
    )
    is_old_object = (old_masks == targets) & (targets > 0)
    assert compute_iou(masks, targets, HEXAGON_VALUE) > 0.05
    assert (masks == old_masks)[is_old_object].mean() > 0.7


@pytest.mark.parametrize('run_name', [*FINISHED_RUNS, INTERRUPTED_RUN, 'learn'])
def test_edit_changes_released_checkpoint(run_name, tmp_path):
    original, path = find_last_checkpoint(run_name), tmp_path / 'model.pth'
    # The new name is also a key of the image memory's state.
    apis.edit(original, path, rename={'disc': 'path'}, remove='square')
    old_masks = load_masks(Path('predictions', run_name))
    expected = np.where(old_masks == 2, 0, old_masks)
    assert (predict_masks(path, tmp_path / 'edited') == expected).mean() > 0.999
    parts = repr(torch.load(path, weights_only=True)['parts'])
    assert "'disc'" not in parts and "'square'" not in parts

    dataset = apis.Folder('shapes/val/images', 'shapes/val/masks', '5=hexagon', others='background')
    values = apis.learn(dataset, path, start=path, options={'later_steps.max_iters': 2})
    assert values['path'] == 1 and 2 not in values.values()
    masks = predict_masks(path, tmp_path / 'learned')
    assert (masks[old_masks == 2] == 0).mean() > 0.8 and (masks[old_masks == 1] == 1).mean() > 0.7


def test_learn_adds_branch_in_place_of_removed_class(tmp_path):
    path = tmp_path / 'model.pth'
    apis.edit('score_fusion/step_1.pth', path, remove='square')
    dataset = apis.Folder('shapes/train/images', 'shapes/train/masks', '2=box', others='background')
    apis.learn(dataset, path, start=path, options={'later_steps.max_iters': 50})
    masks, targets = predict_masks(path, tmp_path / 'masks'), load_masks(Path('shapes/val/masks'))
    assert compute_iou(masks, targets, 2) > 0.5 and compute_iou(masks, targets, 1) > 0.5


@pytest.mark.parametrize(
    ('run_name', 'part_key'),
    [
        ('rcil', 'rc_blocks:RCBlocks'),
        ('recommended', 'replay:PrototypeReplay'),
        ('recommended', 'updates:OrthogonalUpdates'),
        ('closed_form', 'fit:ClosedForm'),
        (INTERRUPTED_RUN, 'labels:PseudoLabels'),
        (INTERRUPTED_RUN, 'fusion:WeightFusion'),
    ],
)
def test_train_loads_released_part_state(run_name, part_key, get_resumed_work_dir, tmp_path):
    """A part that started empty, or recomputed its state, would not notice the perturbation."""
    work_dir = shutil.copytree(run_name, tmp_path / run_name)
    content = torch.load(find_last_checkpoint(work_dir), weights_only=True)
    content['parts'][part_key] = tree_map_only(
        torch.Tensor, perturb_tensor, content['parts'][part_key]
    )
    torch.save(content, find_last_checkpoint(work_dir))
    resume_run(work_dir)
    perturbed, original = (
        load_weights(find_last_checkpoint(directory))
        for directory in (work_dir, get_resumed_work_dir(run_name))
    )
    assert max((perturbed[key] - original[key]).abs().max() for key in original) > 1e-3


def perturb_tensor(tensor):
    """Reverse the axes' entries, which keeps a covariance matrix valid, and halve the values."""
    return tensor.flip(list(range(tensor.ndim))) / 2 if tensor.is_floating_point() else tensor


def test_train_loads_released_image_memory(tmp_path):
    work_dir = shutil.copytree('score_fusion', tmp_path / 'score_fusion')
    content = torch.load(work_dir / 'step_1.pth', weights_only=True)
    content['parts']['memory:ImageMemory']['_extra_state']['steps'][0][0]['path'] = 'missing.jpg'
    torch.save(content, work_dir / 'step_1.pth')
    with pytest.raises(InputError, match=r'missing\.jpg'):
        resume_run(work_dir)


def test_report_reads_released_results(tmp_path):
    page = apis.report(['rcil', 'recommended'], tmp_path / 'report.html').read_text()
    for run_name in ('rcil', 'recommended'):
        assert f'{load_step_results(run_name)[-1]["all"]:.1f}' in page
