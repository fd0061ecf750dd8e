import numpy as np
import pytest
import torch
from helpers import load_masks, load_step_results, make_directory_spec
from mmseg.apis import inference_model, init_model
from PIL import Image

import mmcsseg_cli
from mmcsseg import InputError, apis
from mmcsseg.inference import predictor as tiling


@pytest.fixture(scope='module')
def predictor(rcil_run):
    return apis.load_predictor(rcil_run[1] / 'step_1.pth')


@pytest.fixture(scope='module')
def image_paths(shapes_root):
    return sorted(shapes_root.glob('val/images/*'))


def test_predict_matches_command_for_every_input_type(predictor, rcil_run, image_paths, tmp_path):
    apis.predict(rcil_run[1] / 'step_1.pth', image_paths, tmp_path)
    expected, images = load_masks(tmp_path), list(map(Image.open, image_paths))
    assert list(predictor.classes) == np.unique(expected).tolist() == [0, 1, 2, 4, 5]
    assert predictor.classes[2] == 'square'
    for batch in (image_paths, images, np.stack(images), [x.convert('RGBA') for x in images]):
        np.testing.assert_array_equal(predictor.predict_batch(batch), expected)
    bgr = np.array(images[0])[..., ::-1].copy()
    np.testing.assert_array_equal(predictor.predict(bgr[..., ::-1]), expected[0])


def test_predict_matches_file_for_other_modes(predictor, image_paths, tmp_path):
    image, exif = Image.open(image_paths[0]).crop((0, 0, 48, 40)), Image.Exif()
    exif[0x0112] = 6
    gray = np.array(image.convert('L'))
    variants = {
        'rotated.png': image,
        'palette.png': image.quantize(),
        'gray.png': Image.fromarray(gray),
        '12_bit.png': Image.fromarray(gray.astype(np.uint16) * 15),
        'float.tif': Image.fromarray(gray.astype(np.float32) / 255),
    }
    for name, variant in variants.items():
        variant.save(tmp_path / name, **({'exif': exif} if name == 'rotated.png' else {}))
        actual = predictor.predict(Image.open(tmp_path / name))
        np.testing.assert_array_equal(actual, predictor.predict(tmp_path / name), name)
    scaled = predictor.predict(np.array(image) / 255)
    assert (scaled == predictor.predict(image)).mean() > 0.99 and scaled.any()


@pytest.mark.parametrize('is_tiled', [False, True])
def test_predict_probabilities_agree_with_mask(
    predictor, closed_form_checkpoint, image_paths, is_tiled, monkeypatch
):
    if is_tiled:
        for name, value in {'MAX_UNTILED_PIXELS': 1000, '_TILE': 32, '_MARGIN': 16}.items():
            monkeypatch.setattr(tiling, name, value)
    else:
        predictor = apis.load_predictor(closed_form_checkpoint)
    probabilities = predictor.predict_probabilities(image_paths[0])
    assert probabilities.shape == (len(predictor.classes), 48, 48)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    assert np.median(probabilities.max(0)) > 0.8
    mask = np.array(list(predictor.classes))[probabilities.argmax(0)]
    np.testing.assert_array_equal(mask, predictor.predict(image_paths[0]))


@pytest.mark.parametrize(
    ('image', 'message'),
    [
        ('absent.jpg', 'absent.jpg is missing'),
        (np.zeros((3, 40, 40), np.uint8), r'not \(3, 40, 40\)'),
        (np.zeros((0, 40, 3), np.uint8), r'shape \(0, 40, 3\)'),
        (np.zeros((40, 40), bool), 'not bool'),
        (np.broadcast_to(np.uint8(0), (10_000, 10_000)), 'more than 80,000,000'),
        (['a.jpg'], 'predict_batch'),
    ],
)
def test_predict_rejects_invalid_image(predictor, image, message):
    with pytest.raises(InputError, match=message):
        predictor.predict(image)


def test_test_evaluates_mmseg_checkpoint_on_directory(mmseg_checkpoint_dir, shapes_root, tmp_path):
    checkpoint, config = mmseg_checkpoint_dir / 'model.pth', mmseg_checkpoint_dir / 'model.py'
    root = shapes_root / 'val'
    command = [
        'test', checkpoint, '--config', config, '--images', root / 'images', '--masks', root / 'masks',
        '--classes', '1=disc,2=square', '--others', 'background', '--work-dir', tmp_path,
    ]  # fmt: skip
    assert mmcsseg_cli.main(list(map(str, command))) == 0
    (metrics,) = load_step_results(tmp_path, 'test_step_0.json')
    predictor = apis.load_predictor(checkpoint, config)
    masks = np.stack(predictor.predict_batch(sorted(root.glob('images/*'))))
    targets = load_masks(root / 'masks')
    value = next(value for value, name in predictor.classes.items() if name == 'disc')
    predicted, expected = (masks == value) & (targets != 255), targets == 1
    correct_count, table = (predicted & expected).sum(), (tmp_path / 'test_step_0.txt').read_text()
    assert metrics['precision']['disc'] == pytest.approx(100 * correct_count / predicted.sum())
    assert metrics['recall']['disc'] == pytest.approx(100 * correct_count / expected.sum())
    shown = (
        metrics['precision']['disc'],
        metrics['recall']['disc'],
        metrics['all_without_background'],
    )
    assert all(f' {number:.1f} |' in table for number in shown)


def test_test_accepts_masks_without_a_class(closed_form_checkpoint, shapes_root, tmp_path):
    path = next(
        p
        for p in sorted(shapes_root.glob('val/masks/*'))
        if {1, 2} & set(np.unique(Image.open(p))) == {1}
    )
    split = tmp_path / 'split.txt'
    split.write_text(path.stem)
    dataset = make_directory_spec(
        shapes_root / 'val', '1=disc,2=square', others='background', split=split
    )
    metrics = apis.test_folder(closed_form_checkpoint, dataset, tmp_path)
    assert metrics['iou']['square'] is None
    assert metrics['all_without_background'] == metrics['iou']['disc'] > 0


@pytest.mark.parametrize(
    'head', [{'num_classes': 2, 'out_channels': 1, 'threshold': 0.8}, {'num_classes': 1}]
)
def test_binary_model_matches_mmseg(head, mmseg_checkpoint_dir, shapes_root, image_paths, tmp_path):
    weights = torch.load(mmseg_checkpoint_dir / 'model.pth', weights_only=False)['state_dict']
    for key in ('decode_head.conv_seg.weight', 'decode_head.conv_seg.bias'):
        weights[key] = weights[key][2:] - weights[key][1:2]
    meta = {'classes': ['background', 'disc'][-head['num_classes'] :], 'palette': [[0, 0, 0]] * 2}
    checkpoint = tmp_path / 'binary.pth'
    torch.save({'state_dict': weights, 'meta': {'dataset_meta': meta}}, checkpoint)
    config = apis.load_config(mmseg_checkpoint_dir / 'model.py', {'model.decode_head': head})
    config.test_pipeline = [{'type': 'LoadImageFromFile'}, {'type': 'PackSegInputs'}]

    def predict_with_mmseg(*files):
        samples = inference_model(init_model(*files, device='cpu'), list(map(str, image_paths)))
        return np.stack([sample.pred_sem_seg.data[0] for sample in samples])

    expected = predict_with_mmseg(config, str(checkpoint))
    apis.predict(checkpoint, image_paths, tmp_path / 'masks', config=config)
    config_path, weights_path, _ = apis.export(checkpoint, tmp_path / 'export', config=config).files
    for masks in (
        load_masks(tmp_path / 'masks'),
        predict_with_mmseg(config_path, str(weights_path)),
    ):
        assert (masks != expected).sum() <= 1 < expected.sum()
    dataset = make_directory_spec(shapes_root / 'val', '1=disc', others='background')
    metrics = apis.test_folder(checkpoint, dataset, tmp_path / 'test', config=config)
    recall = 100 * expected[load_masks(shapes_root / 'val/masks') == 1].mean()
    assert metrics['recall']['disc'] == pytest.approx(recall, abs=0.5)
