"""Write the files that the installed release stores, to ``release_<version>.tar.xz``."""

import contextlib
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import timm
import torch

import mmcsseg
from mmcsseg import apis
from mmcsseg.datasets.shapes import write_shapes
from mmcsseg.engine import ContinualRunner

COMMON_OPTIONS = {
    'data_root': 'shapes',
    'model.backbone': {'base_channels': 8, 'stem_channels': 8},
    'model.decode_head': {
        '_delete_': True, 'type': 'FCNHead', 'in_channels': 16, 'channels': 16, 'num_classes': 6,
        'num_convs': 1, 'kernel_size': 1, 'concat_input': False, 'dropout_ratio': 0,
        'norm_cfg': {'type': 'BN'},
    },
    'train_dataloader.batch_size': 4,
    'later_steps.lr_mult': 0.3,
    'train_cfg.max_iters': 300,
    'later_steps.max_iters': 40,
    'default_hooks.checkpoint.interval': 30,
    'scoring': {'samples': 1},
    'last_step': 1,
}  # fmt: skip
SCORE_FUSION_OPTIONS = {
    'model.type': 'FusedEncoderDecoder',
    'model.cut': 'backbone.layer2',
    'method.fit': {'iterations': 20, 'cells': 32},
    'method.memory.per_class': 2,
}
STRUCT_TOKEN_OPTIONS = {
    'model.decode_head': {
        '_delete_': True, 'type': 'StructTokenHead', 'in_channels': 16, 'channels': 8,
        'num_classes': 6, 'variant': 'pwe', 'token_size': (8, 8), 'num_blocks': 1,
        'added_channels': 8,
    },
    'model.test_cfg': {'mode': 'slide', 'crop_size': (32, 32), 'stride': (21, 21)},
}  # fmt: skip
# Work directory name: (method, options).
RUNS = {
    'rcil': ('rcil', {'scenario.order': [2, 3, 1, 4, 5]}),
    'recommended': ('recommended', {}),
    'score_fusion': ('score_fusion_memory', SCORE_FUSION_OPTIONS),
    'struct_token': ('mib', STRUCT_TOKEN_OPTIONS),
    'closed_form': ('closed_form', {'method.fit.ridge': 1}),
    'plop_ewf_interrupted': ('plop', {'method.fusion': {'type': 'WeightFusion'}}),
}


def train_run(name, method, options):
    config = apis.load_config('mmcsseg::demo/rcil.py')
    config.method = apis.load_config(f'mmcsseg::_base_/methods/{method}.py').method
    config.train_dataloader.dataset.pipeline[2].update(size=32)
    config = apis.load_config(config, COMMON_OPTIONS)
    save = ContinualRunner.save

    def save_and_interrupt(runner, path, progress=None):
        save(runner, path, progress)
        if name.endswith('interrupted') and progress and runner.learner.step == 1:
            raise InterruptedError

    with (
        mock.patch.object(ContinualRunner, 'save', save_and_interrupt),
        # ImageMemory stores absolute paths, which would not exist on another machine.
        mock.patch('mmcsseg.datasets.memory.os', **{'path.abspath': os.path.relpath}),
        contextlib.suppress(InterruptedError),
    ):
        apis.train(config, name, options=options)
    Path(name, 'step_0.pth').unlink()
    for log_directory in Path(name).glob('[0-9]*_[0-9]*'):
        shutil.rmtree(log_directory)
    return next(Path(name).glob('*.pth'))


def learn_checkpoint():
    """``learn``'s default recipe, on a backbone with sparse weights, which compress well."""
    torch.manual_seed(0)
    state = timm.create_model('test_vit').state_dict()
    for weight in state.values():
        if weight.ndim > 1:
            weight.copy_(weight.sign() * (torch.rand_like(weight) < 0.05) / 16)
    torch.save(state, 'backbone.pth')
    dataset = apis.Folder(
        'shapes/train/images', 'shapes/train/masks', '1=disc,2=square', others='background'
    )
    options = {'model.decode_head.expansion': 16, 'method.fit.ridge': 1, 'work_dir': 'scratch'}
    path = Path('learn/model.pth')
    apis.learn(dataset, path, backbone='test_vit', weights='backbone.pth', size=96, options=options)
    return path


def remove_owner(member):
    return member.replace(uname='', gname='', deep=False)


def write_archive(path):
    write_shapes(Path('shapes/train'), count=15, seed=0, size=48)
    write_shapes(Path('shapes/val'), count=5, seed=1, size=48)
    checkpoints = [*(train_run(name, *run) for name, run in RUNS.items()), learn_checkpoint()]
    for checkpoint in checkpoints:
        apis.predict(checkpoint, 'shapes/val/images', 'predictions' / checkpoint.parent)
    with tarfile.open(path, 'w:xz') as archive:
        for directory in ('shapes', 'predictions', *(c.parent for c in checkpoints)):
            archive.add(directory, filter=remove_owner)


if __name__ == '__main__':
    output_path = Path(__file__).resolve().with_name(f'release_{mmcsseg.__version__}.tar.xz')
    with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(scratch_directory):
        write_archive(output_path)
