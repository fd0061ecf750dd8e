"""A checkpoint's config never calls an importable function or touches a file."""

import numpy as np
import pytest
import torch
from helpers import ROOT, load_masks, make_directory_spec, make_three_step_config
from mmcv.transforms import BaseTransform
from mmengine.config import Config
from mmseg.registry import MODELS, TRANSFORMS

from mmcsseg import InputError, apis
from mmcsseg.checkpoint.config_sanitizer import sanitize_config
from mmcsseg.checkpoint.format import Checkpoint

# numpy.savez(file='marker') would write marker.npz to the working directory.
SAVEZ = {'resize_type': 'numpy.savez', 'file': 'marker'}
RESIZE_WITH_CALL = {'type': 'RandomResize', 'scale': (96, 96), **SAVEZ}


@TRANSFORMS.register_module()
class ShiftIntensity(BaseTransform):
    """A user's transform."""

    def __init__(self, offsets=None, inner=None, lookup_table_path=None):
        self.offsets, self.inner = offsets or {}, inner

    def transform(self, results):
        if self.inner:
            TRANSFORMS.build({'type': self.inner, 'file': 'marker'})
        for channel, offset in self.offsets.items():
            results['img'][..., channel] += offset
        return results


@MODELS.register_module()
class ActivationNeck(torch.nn.Module):
    """A user's module, which composes a type name from its arguments."""

    def __init__(self, name_parts=('ReLU',), arguments=None):
        super().__init__()
        self.activation = MODELS.build({'type': '.'.join(name_parts), **(arguments or {})})

    def forward(self, features):
        return [self.activation(feature) for feature in features]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_checkpoint(path, transform=None, **model):
    """Copy a released checkpoint, with one more test transform or other model arguments."""
    content = torch.load(ROOT / 'tests/data/format_1/rcil_step_1.pth', weights_only=True)
    config = content['meta']['mmcsseg']['config']
    config['model'].update(model)
    if transform:
        dataset = config['test_dataloader']['dataset']
        dataset['pipeline'] = [dataset['pipeline'][0], transform, *dataset['pipeline'][1:]]
    torch.save(content, path)
    return path


def run_command(command, checkpoint, shapes_root):
    images = shapes_root / 'val/images'
    data = make_directory_spec(shapes_root / 'val', '1=disc', others='background')
    if command == 'predict':
        apis.predict(checkpoint, [images], 'out')
    elif command == 'test':
        apis.test_folder(checkpoint, data, 'out')
    elif command == 'learn':
        apis.learn(data, 'out.pth', start=checkpoint, options={'later_steps.max_iters': 1})
    elif command == 'export':
        apis.export(checkpoint, 'out')
    elif command == 'draw':
        apis.draw(checkpoint, images / '0000.jpg', 'out.png')
    else:
        config = make_three_step_config(shapes_root)
        config.domains = {'a': config.train_dataloader.dataset, 'b': config.val_dataloader.dataset}
        apis.adapt(config, checkpoint, 'out', tune_on='a', targets=['b'])


def assert_rejected(command, checkpoint, shapes_root, expected):
    # adapt falls back on the user's config, which here describes another model.
    reason = "not of the config's model" if command == 'adapt' else f'rejected.*{expected}'
    with pytest.raises(InputError, match=f'{checkpoint.name} is {reason}'):
        run_command(command, checkpoint, shapes_root)
    assert not list(checkpoint.parent.rglob('marker*'))
    assert not list(checkpoint.parent.rglob('config.py'))


@pytest.mark.parametrize('command', ['predict', 'test', 'learn', 'export', 'draw', 'adapt'])
@pytest.mark.parametrize(
    'changes',
    [
        {'transform': RESIZE_WITH_CALL},
        {
            'neck': {
                'type': 'ActivationNeck',
                'name_parts': ['numpy', 'savez'],
                'arguments': {'file': ''},
            }
        },
    ],
    ids=['transform', 'module'],
)
def test_commands_reject_call_of_importable_function(shapes_root, tmp_path, command, changes):
    checkpoint = write_checkpoint(tmp_path / 'model.pth', **changes)
    assert_rejected(command, checkpoint, shapes_root, 'numpy.savez')
    assert not list(tmp_path.glob('*.npz'))


@pytest.mark.parametrize(
    ('transform', 'expected'),
    [
        ({'type': 'numpy.savez', 'file': 'marker'}, 'numpy.savez'),
        ({'type': 'RandomChoiceResize', 'scales': [9], 'resize_type': 'numpy.savez'}, 'savez'),
        ({'type': 'RandomApply', 'transforms': [RESIZE_WITH_CALL]}, 'numpy.savez'),
        ({'type': 'RandomResize', 'scale': (9, 9), 'unknown': 1}, 'unknown=1'),
        ({'type': 'CenterCrop', 'crop_size': 9, 'pad_cfg': {'type': 'numpy.savez'}}, 'savez'),
        ({'type': 'RandomResize', 'scale': (9, 9), 'resize_type': 'Albu'}, 'Albu'),
        ({'type': 'KeyMapper', 'mapping': {'img_path': 'seg_map_path'}}, 'KeyMapper'),
        ({'type': 'LoadBiomedicalImageFromFile', 'decode_backend': 'pickle'}, 'pickle'),
        ({'type': 'Resize', 'scale': (9, 9), 'backend': '{{fileDirname}}'}, 'fileDirname'),
        ({'type': 'Resize', 'scale': torch.ones(2)}, 'not plain data'),
        ({'type': ['Resize']}, 'not registered'),
        ({'type': 'ShiftIntensity', 'inner': 'numpy.savez'}, 'numpy.savez'),
        ({'type': 'ShiftIntensity', 'lookup_table_path': 'marker'}, 'marker'),
        ({'type': 'ShiftIntensity', 'offsets': {"'+str(1)+'": 1}}, 'not an identifier'),
    ],
)
def test_export_rejects_unsafe_transform(shapes_root, tmp_path, transform, expected):
    assert_rejected(
        'export', write_checkpoint(tmp_path / 'model.pth', transform), shapes_root, expected
    )


@pytest.mark.parametrize(
    ('backbone', 'expected'),
    [
        ({'type': 'TIMMBackbone', 'model_name': 'resnet10t', 'norm_layer': 'numpy.savez'}, 'savez'),
        ({'type': 'TIMMBackbone', 'model_name': 'local-dir:marker'}, 'marker'),
        ({'type': 'VPD'}, 'VPD'),
    ],
)
def test_predict_rejects_unsafe_backbone(shapes_root, tmp_path, backbone, expected):
    checkpoint = write_checkpoint(tmp_path / 'model.pth', backbone=backbone)
    assert_rejected('predict', checkpoint, shapes_root, expected)


def test_predict_imports_no_module_that_the_config_names(shapes_root, tmp_path, monkeypatch):
    (tmp_path / 'side_effect.py').write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    for name_parts in (['side_effect'], ['side_effect', 'Layer']):
        neck = {'type': 'ActivationNeck', 'name_parts': name_parts}
        checkpoint = write_checkpoint(tmp_path / 'model.pth', neck=neck)
        assert_rejected('predict', checkpoint, shapes_root, 'side_effect')
    transform = {'type': 'Resize', 'scale': (48, 48), '_scope_': 'side_effect'}
    run_command('predict', write_checkpoint(tmp_path / 'model.pth', transform), shapes_root)
    assert not (tmp_path / 'marker').exists()
    # A config of the user's own may still name an importable object.
    assert MODELS.get('numpy.savez') is np.savez


def test_predict_runs_registered_user_components(shapes_root, tmp_path):
    masks = []
    for offset in (0, 128):
        transform = {'type': 'ShiftIntensity', 'offsets': {0: offset}}
        neck = {'type': 'ActivationNeck', 'name_parts': ['mmengine', 'ReLU']}
        checkpoint = write_checkpoint(tmp_path / f'{offset}.pth', transform, neck=neck)
        apis.predict(checkpoint, [shapes_root / 'val/images'], tmp_path / str(offset))
        masks.append(load_masks(tmp_path / str(offset)))
    assert (masks[0] != masks[1]).any()


def test_export_keeps_safe_transform_arguments(shapes_root, tmp_path):
    transform = {'type': 'RGB2Gray', 'weights': (0.0, 1.0, 0.0)}
    run_command('export', write_checkpoint(tmp_path / 'model.pth', transform), shapes_root)
    assert transform in Config.fromfile(tmp_path / 'out/config.py').test_pipeline


def test_learn_accepts_before_activation_tap(shapes_root, tmp_path):
    content = torch.load(write_checkpoint(tmp_path / 'model.pth'), weights_only=True)
    part = {'type': 'LocalPOD', 'taps': ['backbone:before_activation']}
    content['meta']['mmcsseg']['config']['method']['pod'] = part
    torch.save(content, tmp_path / 'model.pth')
    run_command('learn', tmp_path / 'model.pth', shapes_root)
    assert torch.load(tmp_path / 'out.pth', weights_only=True)['meta']['mmcsseg']['step'] == 2


def test_own_config_replaces_a_rejected_embedded_config(shapes_root, tmp_path):
    config = Config(Checkpoint.load(write_checkpoint(tmp_path / 'safe.pth')).config)
    path = write_checkpoint(
        tmp_path / 'model.pth', {'type': 'TransformBroadcaster', 'transforms': []}
    )
    with pytest.raises(InputError, match='--config'):
        apis.predict(path, shapes_root / 'val/images', 'out')
    assert len(apis.predict(path, shapes_root / 'val/images', 'out', config=config).masks) == 10


def test_sanitize_config_accepts_gradient_clipping(tmp_path):
    checkpoint = Checkpoint.load(write_checkpoint(tmp_path / 'model.pth'))
    checkpoint.config['optim_wrapper']['clip_grad'] = clipping = {'type': 'norm', 'max_norm': 1}
    entries = sanitize_config(checkpoint, 'model.pth', 'optim_wrapper')
    assert entries['optim_wrapper']['clip_grad'] == clipping
