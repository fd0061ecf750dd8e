"""Invalid input is rejected before training, with a one-line message that names the cause."""

import os
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, make_three_step_config, run_python, train_with_callback
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.checkpoint.safe_loading import read_checkpoint_file
from mmcsseg.engine.runner.work_dir import WorkDir


def assert_rejected(config, work_dir, message, **arguments):
    with pytest.raises(InputError, match=message) as caught:
        train_with_callback(lambda *_: pytest.fail('training began'), config, work_dir, **arguments)
    assert '\n' not in str(caught.value)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'train_dataloader.dataset.data_root': '/nowhere'}, '/nowhere does not exist.*data_root'),
        (
            {'val_dataloader.dataset.data_prefix.seg_map_path': 'gone'},
            'gone does not exist.*val_dataloader',
        ),
        ({'train_dataloader.dataset.img_suffix': '.tif'}, r'no \*\.tif image'),
        ({'train_dataloader.dataset.indices': [0]}, 'Step [12] has no training images'),
        ({'train_dataloader.dataset.reduce_zero_label': True}, 'reduce_zero_label=True'),
        (
            {'train_dataloader.dataset.type': 'ADE20KDataset', 'scenario.background': True},
            'reduce_zero_label=True',
        ),
        (
            {'method.rc_blocks.modules': ['backbone.stage*']},
            r"'backbone.stage\*', which matches no module",
        ),
        ({'method.cube.taps': ['backbone.layer9']}, "'backbone.layer9', which matches no module"),
        ({'method.rc_blocks.modules': ['decode_head.conv_seg']}, 'no convolution followed by BN'),
        ({'model.backbone.norm_cfg': {'type': 'GN', 'num_groups': 2}}, 'has GroupNorm'),
        ({'method.loss.type': 'Nonsense'}, 'method.loss must be'),
        ({'method.loss.weight': 3}, "method.loss.*'weight'"),
        ({'method.loss': None, 'method.cube': None}, 'no part that trains'),
        ({'later_steps.iters': 3}, "later_steps has 'iters'"),
        ({'later_steps.max_iters': 0}, 'max_iters must be'),
        ({'scenario.setting': 'disjoint'}, "scenario has 'setting'"),
        ({'start_step': 1}, 'load_from must name'),
        ({'load_from': 'absent.pth'}, 'absent.pth does not exist'),
    ],
)
def test_train_rejects_invalid_config(shapes_root, tmp_path, options, message):
    assert_rejected(make_three_step_config(shapes_root, options), tmp_path, message)


@pytest.mark.parametrize('split', ['train', 'val'])
@pytest.mark.parametrize(
    ('damage', 'message'),
    [
        (
            lambda path: Image.fromarray(np.full((48, 48), 9, np.uint8)).save(path),
            'holds the value 9',
        ),
        (
            lambda path: Image.fromarray(np.full((48, 48), 257, np.uint16)).save(path),
            'holds the value 257',
        ),
        (
            lambda path: Image.new('L', (40, 48)).save(path),
            'is 40x48, but its image 0003.jpg is 48x48',
        ),
        (lambda path: Image.new('RGB', (48, 48)).save(path), 'is RGB'),
        (lambda path: path.write_bytes(path.read_bytes()[:70]), 'cannot be read'),
        (os.remove, 'is missing'),
    ],
)
def test_train_rejects_invalid_mask(shapes_root, tmp_path, split, damage, message):
    shutil.copytree(shapes_root, tmp_path / 'data')
    damage(tmp_path / f'data/{split}/masks/0003.png')
    assert_rejected(
        make_three_step_config(tmp_path / 'data'),
        tmp_path / 'run',
        f'{split}/masks/0003.png {message}',
    )


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (
            {'scenario.order': [4, 2, 5, 3, 1]},
            "step 1 has disc, which the scenario's does not and lacks triangle",
        ),
        ({'scenario.overlapped': False}, 'overlapped=True'),
        ({'model.decode_head.channels': 16}, r'decode_head\.\S+ has shape'),
        ({'start_step': 1}, 'has trained steps 0 to 1'),
    ],
)
def test_train_rejects_mismatched_checkpoint(rcil_run, tmp_path, options, message):
    config, work_dir = rcil_run
    assert_rejected(
        apis.load_config(config, {**options, 'load_from': str(work_dir / 'step_1.pth')}),
        tmp_path,
        message,
    )


def test_commands_reject_truncated_checkpoint(rcil_run, tmp_path):
    config, work_dir = rcil_run
    (tmp_path / 'cut.pth').write_bytes((work_dir / 'step_0.pth').read_bytes()[:50_000])
    process = run_python(
        ROOT / 'tools/test.py',
        work_dir / 'config.py',
        tmp_path / 'cut.pth',
        '--work-dir',
        tmp_path,
        check=False,
    )
    assert (
        process.returncode == 1
        and 'Traceback' not in process.stderr
        and 'cut.pth is truncated' in process.stderr
    )
    assert_rejected(
        apis.load_config(config, {'load_from': str(tmp_path / 'cut.pth')}),
        tmp_path / 'run',
        'truncated',
    )


def test_train_preserves_work_dir_of_another_run(rcil_run, tmp_path):
    config, work_dir = rcil_run
    shutil.copytree(work_dir, tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    assert_rejected(config, tmp_path, 'holds another run')
    changed = apis.load_config(config, {'method.loss.distill_weight': 3})
    assert_rejected(changed, tmp_path, 'method.loss.distill_weight', resume=True)
    with WorkDir(tmp_path).acquire_lock():
        assert_rejected(config, tmp_path, 'Another run is writing', resume=True)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize('zipped', [True, False])
def test_read_checkpoint_file_runs_no_pickled_object(tmp_path, zipped):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    content = {
        'state_dict': {'w': torch.ones(2)},
        'meta': {'x': MkdirOnUnpickle(), 'y': np.ones(3)},
    }
    torch.save(content, tmp_path / 'a.pth', _use_new_zipfile_serialization=zipped)
    assert read_checkpoint_file(tmp_path / 'a.pth')['state_dict']['w'].tolist() == [1, 1]
    assert not (tmp_path / 'ran').exists()
