import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import HOOKS, MODELS
from PIL import Image

from mmcsseg import apis
from mmcsseg.continual import Learner, parse_scenario

ROOT = Path(__file__).parent.parent
METHODS = sorted(path.stem for path in ROOT.glob('configs/_base_/methods/*.py'))
FIT = {'method.fit': {'type': 'FusionFit', 'iterations': 5, 'cells': 32}}
MEMORY = {**FIT, 'method.memory': {'type': 'ImageMemory', 'per_class': 2}}
EWF = {'method.fusion': {'type': 'WeightFusion'}}
VARIANTS = {
    **{name: (name, {}) for name in METHODS},
    'score_fusion_memory': ('score_fusion_memory', {**MEMORY, 'model.cut': 'backbone.layer2'}),
    'rcil_with_ewf': ('rcil_published', EWF),
    'plop_with_ewf_and_rc': (
        'plop', {**EWF, 'method.rc_blocks': {'type': 'RCBlocks', 'modules': 'backbone.layer2'}},
    ),
}  # fmt: skip


def make_two_step_config(data_root, options=None, method='rcil'):
    """Return the demo's config with two steps, for any method of ``VARIANTS``."""
    base, changes = VARIANTS[method]
    defaults = {'scenario.steps': '4-1', 'scoring': {'samples': 1}, **changes}
    return make_three_step_config(data_root, {**defaults, **(options or {})}, base)


def make_three_step_config(data_root, options=None, method='rcil'):
    """Return the demo's config with the given ``method`` and a few iterations per step."""
    config = apis.load_config('mmcsseg::demo/rcil.py', {'data_root': data_root})
    config.method = apis.load_config(f'mmcsseg::_base_/methods/{method}.py').method
    config.train_dataloader.dataset.pipeline[2].update(size=32, area=(0.35, 0.6))
    if 'branch' in config.method:
        config.model.type = 'FusedEncoderDecoder'
    defaults = {
        'train_cfg.max_iters': 4,
        'later_steps.max_iters': 4,
        'train_dataloader.batch_size': 4,
    }
    defaults['randomness.deterministic'] = torch.cuda.is_available()  # Tests compare runs exactly.
    return apis.load_config(config, {**defaults, **(options or {})})


def make_directory_spec(root, classes, **flags):
    return apis.Folder(root / 'images', root / 'masks', classes, **flags)


def load_masks(directory):
    return np.stack([Image.open(path) for path in sorted(directory.glob('*.png'))])


def load_images(root):
    """(N, 3, H, W) in BGR, as a test pipeline gives them."""
    images = np.stack([Image.open(path) for path in sorted(root.glob('images/*'))])
    return torch.from_numpy(images).permute(0, 3, 1, 2).flip(1)


def compute_iou(predicted, target, value):
    return ((predicted == value) & (target == value)).sum() / (
        (predicted == value) | (target == value)
    ).sum()


def load_weights(path):
    return torch.load(path, weights_only=True)['state_dict']


def assert_same_weights(a, b):
    torch.testing.assert_close(load_weights(a), load_weights(b), rtol=0, atol=0)


def load_step_results(directory, name='results.json'):
    return json.loads((directory / name).read_text())['steps']


def run_python(*arguments, check=True, **options):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == 0 or not check, process.stdout[-2000:] + process.stderr[-4000:]
    return process


def compute_value_and_gradient(function, x):
    x = x.detach().clone().requires_grad_()
    value = function(x)
    return value.detach(), torch.autograd.grad(value, x)[0]


class InjectedError(Exception):
    pass


@HOOKS.register_module()
class CallbackHook(Hook):
    """Calls ``CallbackHook.action(runner, batch)`` before every iteration."""

    action = None

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        CallbackHook.action(runner, data_batch)


def train_with_callback(action, config, directory, **arguments):
    CallbackHook.action = action
    return apis.train(
        config, directory, options={'custom_hooks': [{'type': 'CallbackHook'}]}, **arguments
    )


def make_failing_callback(step, iteration):
    def raise_error(runner, batch):
        if (runner.learner.step, runner.iter) == (step, iteration):
            raise InjectedError

    return raise_error


def assert_resumes_exactly(config, directory):
    """Check that a run that fails inside step 2 resumes to the weights in ``directory / 'whole'``."""

    apis.train(config, directory / 'whole')
    with pytest.raises(InjectedError):
        train_with_callback(make_failing_callback(2, 3), config, directory / 'resumed')
    apis.train(config, directory / 'resumed', resume=True)
    assert_same_weights(directory / 'resumed/step_2.pth', directory / 'whole/step_2.pth')


def add_neck(config, **context):
    """The tiny model with its ASPP inside a supervised body/edge neck."""
    aspp = {'type': 'ASPPHead', 'in_channels': 32, 'channels': 16, 'dilations': (1, 3)}
    return apis.load_config(config, {'model': {
        'type': 'BodyEdgeEncoderDecoder',
        'neck': {'type': 'BodyEdgeNeck', 'low_channels': 16, 'fine_channels': 8, 'context': context or aspp},
        'supervision': {'channels': 16},
        'decode_head': {
            '_delete_': True, 'type': 'FCNHead', 'in_channels': 32, 'channels': 16, 'num_classes': 6,
            'concat_input': False, 'dropout_ratio': 0, 'align_corners': True, 'norm_cfg': {'type': 'BN'},
            'loss_decode': {'type': 'HardPixelLoss'},
        },
    }})  # fmt: skip


def use_token_head(config, variant='pwe'):
    """The tiny model with a StructToken head, which predicts in windows of the training crop."""
    return apis.load_config(config, {
        'model.decode_head': {
            '_delete_': True, 'type': 'StructTokenHead', 'in_channels': 32, 'channels': 16,
            'num_classes': 6, 'variant': variant, 'token_size': (8, 8), 'num_blocks': 1,
            'added_channels': 16,
        },
        'model.test_cfg': {'mode': 'slide', 'crop_size': (32, 32), 'stride': (21, 21)},
    })  # fmt: skip


def build_learner_after_step_0(classes, steps, options=None, method='rcil'):
    init_default_scope('mmseg')
    torch.manual_seed(0)
    config = make_three_step_config(
        'unused', {'model.decode_head.num_classes': len(classes), **(options or {})}, method
    )
    model = revert_sync_batchnorm(MODELS.build(config.model))
    learner = Learner(model, parse_scenario(classes, steps), config.method)
    learner.initialize_model()
    learner.begin_step()
    learner.end_step()
    return learner.eval()


def predict_with_onnx(path, images):
    session = pytest.importorskip('onnxruntime').InferenceSession(path)
    pixels = (
        np.asarray(Image.open(p), np.float32).transpose(2, 0, 1)[None]
        for p in sorted(images.iterdir())
    )
    return np.concatenate([session.run(['mask'], {'image': x})[0] for x in pixels])
