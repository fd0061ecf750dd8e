"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import os
import shutil
import subprocess
import zipfile

import pytest
import timm
from helpers import ROOT, make_directory_spec, make_three_step_config, run_python
from PIL import Image

from mmcsseg import InputError, apis

DEMO = """
import sys, mmcsseg, mmcsseg_cli
assert mmcsseg.__file__.startswith(sys.argv[1]) and mmcsseg_cli.__file__.startswith(sys.argv[1])
print(mmcsseg.apis.demo('demo', {'train_cfg.max_iters': 3, 'later_steps.max_iters': 3}))
print(mmcsseg.apis.report('demo/rcil'))
open('mine.py', 'w').write("_base_ = 'mmcsseg::voc/plop_r101_15-1.py'")
assert mmcsseg.apis.load_config('mine.py').method.pod.type == 'LocalPOD'
"""


@pytest.fixture(scope='module')
def source_repository(tmp_path_factory):
    root = tmp_path_factory.mktemp('source') / 'mmcsseg'
    ignored = shutil.ignore_patterns(
        '.*', '__pycache__', '*.egg-info', 'build', 'work_dirs', 'data'
    )
    shutil.copytree(ROOT, root, ignore=ignored)
    author = ['-c', 'user.name=test', '-c', 'user.email=test@example.invalid']
    for command in (['init'], ['add', '.'], [*author, 'commit', '--message', 'All']):
        subprocess.run(['git', *command], cwd=root, check=True, capture_output=True)
    return root


@pytest.mark.parametrize('install_from', ['wheel', 'git'])
def test_demo_runs_from_installed_package(source_repository, tmp_path, install_from):
    target, requirement = tmp_path / 'site', f'git+{source_repository.as_uri()}'
    if install_from == 'wheel':
        run_python('-m', 'pip', 'wheel', '--no-deps', '--wheel-dir', tmp_path, source_repository)
        requirement = next(tmp_path.glob('*.whl'))
        with zipfile.ZipFile(requirement) as wheel:
            lines = wheel.read(next(n for n in wheel.namelist() if n.endswith('METADATA'))).decode()
        # A bare install must leave a user's mmseg alone.
        required = [
            x for x in lines.splitlines() if x.startswith('Requires-Dist') and 'extra ==' not in x
        ]
        assert required and not any('mm' in line for line in required)
    run_python('-m', 'pip', 'install', '--no-deps', '--target', target, requirement)
    environment = {**os.environ, 'PYTHONPATH': str(target)}
    table = run_python('-c', DEMO, target, cwd=tmp_path, env=environment).stdout
    assert table.count('| RCIL') == table.count('| fine-tuning') == 3
    assert Image.open(tmp_path / 'demo/predictions.png').width > 600

    help_process = run_python(
        '-X', 'importtime', target / 'bin/mmcsseg', '--help', cwd=tmp_path, env=environment
    )
    assert 'predict' in help_process.stdout and not any(
        name in help_process.stderr for name in ('torch', 'numpy')
    )


def test_failed_download_names_local_file_option(shapes_root, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError('no route to host')

    monkeypatch.setattr(timm.models._builder, 'load_state_dict_from_hf', fail_download)
    with pytest.raises(InputError, match=r'no route to host.*--weights'):
        dataset = make_directory_spec(shapes_root / 'train', '1=disc', others='background')
        apis.learn(dataset, tmp_path / 'model.pth', backbone='test_vit')
    pretrained = {'_delete_': True, 'type': 'Pretrained', 'checkpoint': 'timm://resnet18.tv_in1k'}
    with pytest.raises(InputError, match=r'model\.backbone\.init_cfg\.checkpoint'):
        apis.train(
            make_three_step_config(shapes_root, {'model.backbone.init_cfg': pretrained}), tmp_path
        )
