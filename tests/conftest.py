import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch

# Triton reads this when it is imported, which importing mmseg may do.
if not torch.cuda.is_available():
    os.environ['TRITON_INTERPRET'] = '1'
# Tolerances are those of float32, which cuDNN would otherwise round to TF32.
torch.backends.cudnn.allow_tf32 = False
os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'  # For deterministic runs after other tests.

import timm
from helpers import make_directory_spec, make_three_step_config

from mmcsseg import apis
from mmcsseg.datasets.shapes import write_shapes


def pytest_collection_finish():
    # Otherwise every full collection, which mmengine forces per dataset, scans all imported modules.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Extension modules report frozen objects as leaks at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker('cuda') and not torch.cuda.is_available():
        pytest.skip('needs a GPU')
    if item.get_closest_marker('onnx'):
        pytest.importorskip('onnxruntime', reason='needs onnxruntime, which is not installed')
    # A run with randomness.deterministic sets this for the whole process.
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope='session', autouse=True)
def isolate_cache_directory(tmp_path_factory):
    os.environ['XDG_CACHE_HOME'] = str(tmp_path_factory.mktemp('cache'))


@pytest.fixture(scope='session')
def reference():
    arrays = {
        k: v for path in Path(__file__).parent.glob('data/*.npz') for k, v in np.load(path).items()
    }

    def load_case(name):
        prefix = name and f'{name}.'
        return {k[len(prefix) :]: torch.tensor(arrays[k]) for k in arrays if k.startswith(prefix)}

    return load_case


@pytest.fixture(scope='session')
def shapes_root(tmp_path_factory):
    root = tmp_path_factory.mktemp('shapes')
    write_shapes(root / 'train', count=30, seed=0, size=48)
    write_shapes(root / 'val', count=10, seed=1, size=48)
    return root


@pytest.fixture(scope='session')
def rcil_run(shapes_root, tmp_path_factory):
    """Return (config, work directory) of an RCIL run in a shuffled class order that has converged."""
    config = make_three_step_config(shapes_root, {
        'scenario.order': [4, 2, 5, 1, 3],
        'method.rc_blocks.first_step': 0,
        'train_cfg.max_iters': 300,
        'later_steps.max_iters': 80,
    })  # fmt: skip
    directory = tmp_path_factory.mktemp('rcil_run')
    apis.train(config, directory)
    return config, directory


@pytest.fixture(scope='session')
def small_backbone(tmp_path_factory):
    """Arguments for ``learn`` that need no download. Random features distinguish colors."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp('backbone') / 'weights.pth'
    torch.save(timm.create_model('test_vit').state_dict(), path)
    options = {'model.decode_head.expansion': 64, 'method.fit.ridge': 1, 'log_level': 'WARNING'}
    return {'backbone': 'test_vit', 'weights': path, 'size': 192, 'options': options}


@pytest.fixture(scope='session')
def closed_form_checkpoint(shapes_root, small_backbone, tmp_path_factory):
    """A closed-form checkpoint of discs and squares."""
    path = tmp_path_factory.mktemp('closed_form') / 'model.pth'
    apis.learn(
        make_directory_spec(shapes_root / 'train', '1=disc,2=square', others='background'),
        path,
        **small_backbone,
    )
    return path


@pytest.fixture(scope='session')
def mmseg_checkpoint_dir(shapes_root, tmp_path_factory):
    """A plain mmseg model, trained by mmseg's runner on three classes in a different order."""
    directory = tmp_path_factory.mktemp('mmseg_checkpoint')
    config = make_three_step_config(shapes_root, {'train_cfg.max_iters': 200})
    for key in (
        'runner_type',
        'custom_hooks',
        'custom_imports',
        'scenario',
        'method',
        'later_steps',
    ):
        config.pop(key)
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    config.train_dataloader.sampler = {'type': 'InfiniteSampler'}
    config.train_dataloader.dataset.metainfo = {'classes': ('square', 'background', 'disc')}
    config.model.decode_head.num_classes = 3
    config.dump(directory / 'model.py')
    apis.train(config, directory / 'run')
    (directory / 'run/iter_200.pth').rename(directory / 'model.pth')
    return directory
