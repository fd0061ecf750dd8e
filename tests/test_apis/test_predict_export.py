import json
import shutil

import numpy as np
import pytest
import torch
from helpers import load_masks, make_three_step_config, predict_with_onnx, run_python
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from PIL import Image

import mmcsseg_cli
from mmcsseg import InputError, apis
from mmcsseg.inference import predictor

WITHOUT_MMCSSEG = """
import sys, numpy, pathlib
sys.modules['mmcsseg'] = None
from mmseg.apis import inference_model, init_model
model = init_model('config.py', 'model.pth', 'cpu')
paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
numpy.save('masks.npy', [inference_model(model, str(p)).pred_sem_seg.data[0].numpy() for p in paths])
"""


@pytest.mark.parametrize('seed', range(8))
def test_predictor_matches_mmseg_predict(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    init_default_scope('mmseg')
    slide = {'mode': 'slide', 'crop_size': (32, 32), 'stride': (20, 20)}
    config = make_three_step_config('unused', {
        'model.decode_head.align_corners': bool(seed % 2),
        'model.data_preprocessor.test_cfg': {'size_divisor': 32} if seed % 3 else None,
        'model.test_cfg': slide if seed > 5 else {'mode': 'whole'},
    })  # fmt: skip
    model = revert_sync_batchnorm(MODELS.build(config.model))
    model.train()(torch.randn(4, 3, 32, 32))
    model.decode_head.conv_seg.bias.data.zero_()
    image, size = (
        torch.randint(256, (3, *rng.integers(33, 90, 2))).byte(),
        tuple(rng.integers(5, 600, 2).tolist()),
    )
    sample = SegDataSample(metainfo={'ori_shape': size, 'img_shape': tuple(image.shape[1:])})
    expected = (
        model.eval()
        .test_step({'inputs': [image], 'data_samples': [sample]})[0]
        .pred_sem_seg.data[0]
    )
    assert len(expected.unique()) > 1
    assert (predictor.Predictor(model)(image, size) == expected).float().mean() > 0.999


@pytest.mark.parametrize('size', [(232, 472), (464, 944)])
def test_predictor_tiling_matches_untiled_output(size, monkeypatch):
    torch.manual_seed(0)
    init_default_scope('mmseg')
    config = make_three_step_config('unused').model
    config.decode_head = {
        'type': 'FCNHead',
        'in_channels': 32,
        'channels': 8,
        'num_classes': 6,
        'num_convs': 1,
    }
    model = revert_sync_batchnorm(MODELS.build(config))
    model.decode_head.conv_seg.bias.data.zero_()
    predict, image = predictor.Predictor(model), torch.randint(256, (3, 232, 472)).byte()
    untiled, input_sizes = predict(image, size), []
    predict.model.register_forward_pre_hook(
        lambda _, inputs: input_sizes.append(inputs[0].shape[2:])
    )
    for name, value in {'MAX_UNTILED_PIXELS': 1000, '_TILE': 96, '_MARGIN': 64}.items():
        monkeypatch.setattr(predictor, name, value)
    assert (predict(image, size) == untiled).float().mean() > 0.9999 and len(untiled.unique()) > 1
    assert len(input_sizes) == 15 and np.max(input_sizes) == 224


def test_predict_reports_invalid_files_and_continues(
    closed_form_checkpoint, shapes_root, tmp_path, capsys
):
    images = shutil.copytree(shapes_root / 'val/images', tmp_path / 'images')
    (images / '0001.jpg').write_bytes((images / '0001.jpg').read_bytes()[:900])
    shutil.copy(images / '0002.jpg', images / '0002.png')
    Image.new('RGB', (1, 1)).save(images / 'dot.v2.png')
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new('RGB', (40, 20)).save(images / 'rotated.jpg', exif=exif)
    out = tmp_path / 'out'
    command = ['predict', closed_form_checkpoint, images, 'absent.jpg', '--out', out, '--overlays']
    assert mmcsseg_cli.main(list(map(str, command))) == 1
    errors = capsys.readouterr().err
    assert all(
        text in errors for text in ('0001.jpg cannot be read', 'same stem', 'absent.jpg is missing')
    )
    assert len(list(out.glob('*.png'))) == len(list(out.glob('overlays/*.jpg'))) == 10
    assert (Image.open(out / 'dot.v2.png').size, Image.open(out / 'rotated.png').size) == (
        (1, 1),
        (20, 40),
    )
    mapping = json.loads((out / 'classes.json').read_text())
    assert [(entry['value'], entry['name']) for entry in mapping] == [
        (0, 'background'),
        (1, 'disc'),
        (2, 'square'),
    ]


def test_predict_and_export_keep_annotations_and_runs(rcil_run, shapes_root, tmp_path):
    checkpoint, masks = (
        rcil_run[1] / 'step_2.pth',
        shutil.copytree(shapes_root / 'val/masks', tmp_path / 'masks'),
    )
    (masks / '0000.png').unlink()
    for _ in range(2):
        assert apis.predict(checkpoint, shapes_root / 'val/images/0000.jpg', masks).masks
    with pytest.raises(InputError, match='not from mmcsseg predict'):
        apis.predict(checkpoint, shapes_root / 'val/images', masks)
    with pytest.raises(InputError, match='is no export'):
        apis.export(checkpoint, rcil_run[1])


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        ({'type': 'pathlib.Path'}, "needs 'pathlib.Path'.*--import"),
        ({'conv_cfg': {'type': 'MyConv'}}, "needs 'MyConv'.*--import"),
        ({'table': 'data/table.pkl'}, 'is not opened'),
    ],
)
def test_predict_rejects_unregistered_types_in_checkpoint(
    rcil_run, shapes_root, tmp_path, change, message
):
    content = torch.load(rcil_run[1] / 'step_2.pth', weights_only=True)
    content['meta']['mmcsseg']['config']['model']['backbone'].update(change)
    torch.save(content, tmp_path / 'changed.pth')
    with pytest.raises(InputError, match=message):
        apis.predict(tmp_path / 'changed.pth', shapes_root / 'val/images', tmp_path / 'out')


@pytest.mark.onnx
def test_export_predicts_same_masks_without_mmcsseg(rcil_run, shapes_root, tmp_path):
    checkpoint, images, out = (
        rcil_run[1] / 'step_1.pth',
        shapes_root / 'val/images',
        tmp_path / 'export',
    )
    apis.predict(checkpoint, images, tmp_path / 'masks')
    expected = load_masks(tmp_path / 'masks')
    assert np.unique(expected).tolist() == [0, 1, 2, 4, 5]
    assert [path.name for path in apis.export(checkpoint, out, onnx=True).files] == [
        'model.onnx', 'config.py', 'model.pth', 'classes.json',
    ]  # fmt: skip
    run_python('-c', WITHOUT_MMCSSEG, images, cwd=out)
    np.testing.assert_array_equal(np.load(out / 'masks.npy'), expected)
    np.testing.assert_array_equal(predict_with_onnx(out / 'model.onnx', images), expected)
    apis.export(rcil_run[1] / 'step_2.pth', out)
    assert not (out / 'model.onnx').exists()


@pytest.mark.onnx
def test_export_supports_pyramid_pooling_and_padding(shapes_root, tmp_path):
    config = make_three_step_config(
        shapes_root,
        {'scenario.steps': 'joint', 'model.data_preprocessor.test_cfg': {'size_divisor': 32}},
    )
    config.model.decode_head = {
        'type': 'PSPHead',
        'in_channels': 32,
        'channels': 8,
        'num_classes': 6,
    }
    apis.train(config, tmp_path / 'run')
    apis.export(tmp_path / 'run/step_0.pth', tmp_path, onnx=True)
    apis.predict(tmp_path / 'run/step_0.pth', shapes_root / 'val/images', tmp_path / 'masks')
    assert (
        predict_with_onnx(tmp_path / 'model.onnx', shapes_root / 'val/images')
        == load_masks(tmp_path / 'masks')
    ).mean() > 0.999


@pytest.mark.onnx
def test_export_writes_only_onnx_for_custom_model(closed_form_checkpoint, shapes_root, tmp_path):
    result = apis.export(closed_form_checkpoint, tmp_path / 'export')
    assert [path.name for path in result.files] == ['model.onnx', 'classes.json']
    assert 'ONNX alone' in result.notes[-1]
    apis.predict(closed_form_checkpoint, shapes_root / 'val/images', tmp_path / 'masks')
    assert (
        predict_with_onnx(result.files[0], shapes_root / 'val/images')
        == load_masks(tmp_path / 'masks')
    ).mean() > 0.998
