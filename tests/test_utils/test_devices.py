"""Selecting the device, and releasing the log file."""

import logging
import sys

import pytest
import torch
from helpers import (
    add_neck,
    load_masks,
    make_directory_spec,
    make_two_step_config,
    train_with_callback,
)
from mmengine.device import get_device
from mmengine.logging import MMLogger

from mmcsseg import InputError, apis
from mmcsseg.utils.device import select_device, use_device
from mmcsseg_cli import main

DATASET_FLAGS = '--images images --masks masks --classes 0=background,1=disc'


def load_plain_config(mmseg_checkpoint_dir):
    return apis.load_config(mmseg_checkpoint_dir / 'model.py', {'train_cfg.max_iters': 1})


def record_device_types(config, work_dir, **arguments):
    device_types = set()

    def record_batch(runner, batch):
        device_types.update(parameter.device.type for parameter in runner.model.parameters())
        if 'images' in batch and batch['images'].is_pinned():
            device_types.add('pinned')

    train_with_callback(record_batch, config, work_dir, **arguments)
    return device_types


@pytest.mark.parametrize(
    'command',
    [
        'demo',
        'train {config}',
        'test {config} {checkpoint}',
        f'test {{checkpoint}} {DATASET_FLAGS}',
        'compare {config}',
        f'learn {DATASET_FLAGS} --out model.pth',
        'predict {checkpoint} image.png --out masks',
        'adapt mmcsseg::adaptation/camvid_day_to_dusk.py {checkpoint}',
        'draw {checkpoint} image.png --out neck.png',
    ],
)
def test_command_rejects_unavailable_device(rcil_run, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    paths = {'config': rcil_run[1] / 'config.py', 'checkpoint': rcil_run[1] / 'step_2.pth'}
    arguments = [argument.format(**paths) for argument in command.split()]
    assert main([*arguments, '--device', 'cuda:99']) == 1
    assert 'device cuda:99 is not available' in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize('device', ['mps', 'gpu', 'cuda:-1', 'cuda:', 'meta', '', 0])
def test_select_device_rejects_other_names(device):
    with pytest.raises(InputError, match='device must be cpu, cuda or cuda:N'):
        select_device(device)


def test_use_device_rejects_index_with_launcher(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 2)
    assert select_device('cuda:1') == torch.device('cuda', 1)
    with pytest.raises(InputError, match='CUDA_VISIBLE_DEVICES'), use_device('cuda:1', 'pytorch'):
        pass


@pytest.mark.parametrize(('detected', 'requested'), [('mps', None), ('cuda', 'cpu')])
def test_train_overrides_detected_device(
    shapes_root, mmseg_checkpoint_dir, tmp_path, monkeypatch, detected, requested
):
    monkeypatch.setattr('mmengine.device.utils.DEVICE', detected)
    configs = [
        make_two_step_config(shapes_root, {'last_step': 0}),
        load_plain_config(mmseg_checkpoint_dir),
    ]
    for index, config in enumerate(configs):
        assert record_device_types(config, tmp_path / str(index), device=requested) == {'cpu'}
    assert get_device() == detected


def test_train_rejects_plain_amp_on_cpu(mmseg_checkpoint_dir, tmp_path):
    with pytest.raises(InputError, match='needs CUDA'):
        apis.train(load_plain_config(mmseg_checkpoint_dir), tmp_path, amp=True, device='cpu')


def test_runners_close_log_files(
    shapes_root, mmseg_checkpoint_dir, closed_form_checkpoint, tmp_path
):
    earlier_names = set(MMLogger._instance_dict)
    data = make_directory_spec(shapes_root / 'val', '3=triangle', others='background')
    apis.learn(data, tmp_path / 'model.pth', start=closed_form_checkpoint)
    apis.train(load_plain_config(mmseg_checkpoint_dir), tmp_path / 'plain')
    with pytest.raises(InputError, match='cannot be built'):
        apis.train(
            make_two_step_config(shapes_root, {'model.backbone.depth': 3}), tmp_path / 'failed'
        )
    loggers = [v for k, v in MMLogger._instance_dict.items() if k not in earlier_names]
    assert sum(bool(logger.log_file) for logger in loggers) >= 2
    handlers = [handler for logger in loggers for handler in logger.handlers]
    assert not any(isinstance(handler, logging.FileHandler) for handler in handlers)


@pytest.mark.parametrize('module', ['onnx', 'onnxscript', 'onnxruntime'])
def test_export_names_missing_onnx_package(closed_form_checkpoint, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'--onnx needs .*\b{module}\b.*pip install'):
        apis.export(tmp_path / 'not_opened.pth', tmp_path / 'export', onnx=True)
    with pytest.raises(InputError, match=rf'exported as ONNX, which needs .*\b{module}\b'):
        apis.export(closed_form_checkpoint, tmp_path / 'export')
    assert not list(tmp_path.iterdir())


@pytest.mark.cuda
@pytest.mark.parametrize('device', [None, 'cuda', 'cuda:0', 'cpu'])
def test_train_uses_requested_device(shapes_root, mmseg_checkpoint_dir, tmp_path, device):
    expected = {'cpu'} if device == 'cpu' else {'cuda'}
    for name, config in {
        'continual': make_two_step_config(shapes_root),
        'plain': load_plain_config(mmseg_checkpoint_dir),
    }.items():
        actual = record_device_types(config, tmp_path / name, device=device)
        assert actual - ({'pinned'} if device != 'cpu' else set()) == expected


@pytest.mark.cuda
def test_inference_allocates_only_on_requested_device(
    shapes_root, closed_form_checkpoint, tmp_path
):
    config, image = add_neck(make_two_step_config(shapes_root)), shapes_root / 'val/images/0000.jpg'
    apis.train(config, tmp_path / 'run')
    checkpoint = tmp_path / 'run/step_1.pth'
    data = make_directory_spec(shapes_root / 'val', '3=triangle', others='background')
    for device in ('cpu', 'cuda:0'):
        output_directory = tmp_path / device.replace(':', '')
        for command, *arguments in [
            (apis.predict, closed_form_checkpoint, image.parent, output_directory),
            (apis.test, config, checkpoint, output_directory),
            (apis.draw, checkpoint, image, output_directory / 'drawn/neck.png'),
        ]:
            allocation_count = count_cuda_allocations()
            command(*arguments, device=device)
            assert (count_cuda_allocations() > allocation_count) == (device != 'cpu'), command
        apis.learn(
            data, output_directory / 'model.pth', start=closed_form_checkpoint, device=device
        )
    assert (load_masks(tmp_path / 'cpu') == load_masks(tmp_path / 'cuda0')).mean() > 0.99


def count_cuda_allocations():
    return torch.cuda.memory_stats().get('allocation.all.allocated', 0)
