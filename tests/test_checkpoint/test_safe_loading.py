"""No command runs what a checkpoint holds, and files of every released format still open."""

import os

import pytest
import torch
from helpers import ROOT, load_step_results, make_directory_spec
from mmengine.config import Config

from mmcsseg import apis
from mmcsseg.checkpoint.format import FORMAT, Checkpoint
from mmcsseg_cli import main


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def build_commands(rcil_run, shapes_root, path, out):
    config = rcil_run[1] / 'config.py'
    data_flags = ['--images', shapes_root / 'val/images', '--masks', shapes_root / 'val/masks']
    data_flags += ['--classes', '1=disc', '--others', 'background']
    short_run = ['--cfg-options', 'later_steps.max_iters=1']
    return {
        'predict': ['predict', path, shapes_root / 'val/images', '--out', out],
        'export': ['export', path, '--out', out],
        'test_directory': ['test', path, *data_flags, '--work-dir', out],
        'learn': ['learn', *data_flags, '--from', path, '--out', out / 'new.pth', *short_run],
        'draw': ['draw', path, shapes_root / 'val/images/0000.jpg', '--out', out / 'neck.png'],
        'convert': ['convert', path, '--out', out],
        'test': ['test', config, path, '--work-dir', out],
        'train': ['train', config, '--work-dir', out, *short_run, f'load_from={path}'],
    }


@pytest.mark.parametrize('payload', ['pickle', 'config'])
def test_commands_run_no_code_from_checkpoint(rcil_run, shapes_root, tmp_path, payload, capsys):
    content, marker = torch.load(rcil_run[1] / 'step_1.pth', weights_only=True), tmp_path / 'ran'
    if payload == 'pickle':
        content['message_hub'] = MkdirOnUnpickle(marker)
    else:
        config = content['meta']['mmcsseg']['config']
        config['model']['neck'] = {'type': 'os.makedirs', 'name': str(marker)}
        config['custom_imports'] = {'imports': 'this'}
    torch.save(content, tmp_path / 'theirs.pth')
    for name in build_commands(rcil_run, shapes_root, '', tmp_path):
        command = build_commands(rcil_run, shapes_root, tmp_path / 'theirs.pth', tmp_path / name)[
            name
        ]
        uses_its_config = name not in ('test', 'train', 'convert')
        fails = name == 'convert' or (uses_its_config and (payload == 'config' or name == 'draw'))
        assert main(list(map(str, command))) == fails, name
        printed = capsys.readouterr()
        assert ('--import' in printed.err) == (payload == 'config' and uses_its_config), name
        assert not marker.exists() and 'Zen of Python' not in printed.out


def test_import_flag_registers_user_components(
    rcil_run, shapes_root, tmp_path, monkeypatch, capsys
):
    (tmp_path / 'my_parts.py').write_text(
        'from mmseg.models import ResNet\nfrom mmseg.registry import MODELS\n'
        "MODELS.register_module('MyNet', module=ResNet)\n"
    )
    content = torch.load(rcil_run[1] / 'step_1.pth', weights_only=True)
    content['meta']['mmcsseg']['config']['model']['backbone']['type'] = 'MyNet'
    torch.save(content, tmp_path / 'mine.pth')
    monkeypatch.chdir(tmp_path)
    command = ['predict', 'mine.pth', str(shapes_root / 'val/images'), '--out', 'masks']
    assert main(command) == 1 and '--import' in capsys.readouterr().err
    assert main([*command, '--import', 'my_parts']) == 0


@pytest.mark.parametrize('version', range(1, FORMAT + 1))
def test_checkpoint_of_every_format_tests_resumes_and_learns(shapes_root, tmp_path, version):
    directory = ROOT / f'tests/data/format_{version}'
    saved = Checkpoint.load(directory / 'rcil_step_1.pth')
    config = apis.load_config(Config(saved.config), {'custom_hooks': []})
    (tmp_path / 'shapes').symlink_to(shapes_root)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        metrics = apis.test(config, directory / 'rcil_step_1.pth', 'test')
        assert metrics['iou'] == pytest.approx(saved.results.steps[-1]['iou'], abs=1)
        inside = {'load_from': str(directory / 'rcil_latest.pth')}
        apis.train(config, 'resumed', resume=True, options=inside)
    assert load_step_results(tmp_path / 'resumed')[1]['iou'] == pytest.approx(metrics['iou'], abs=3)

    rings = make_directory_spec(shapes_root / 'val', '4=ring', others='background')
    assert len(apis.learn(rings, tmp_path / 'more.pth', start=directory / 'closed_form.pth')) == 4
