"""Images of any bit depth and format are read alike by inspect, training and prediction."""

import cv2
import numpy as np
import pytest
import tifffile
from helpers import assert_same_weights, load_masks, make_directory_spec, make_three_step_config
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.checkpoint.format import Checkpoint
from mmcsseg.datasets import ScenarioData
from mmcsseg.datasets.dataset_index import build_dataset_index

CLASSES = '0=background,1=red'
LOADING = [{'type': 'LoadImageFromFile'}, {'type': 'LoadAnnotations'}]


def write_png(path, rgb):
    cv2.imwrite(str(path.with_suffix('.png')), rgb[..., ::-1] if rgb.ndim == 3 else rgb)


def write_tiff(path, rgb, **options):
    photometric = 'rgb' if rgb.ndim == 3 else 'minisblack'
    tifffile.imwrite(path.with_suffix('.tif'), rgb, **{'photometric': photometric, **options})


def write_scenes(root, write_image=write_png, seed=0, count=4):
    """Write noisy images with one red rectangle each, and return their RGB pixels."""
    rng, images = np.random.default_rng(seed), []
    for name in ('images', 'masks'):
        (root / name).mkdir(parents=True)
    for index in range(count):
        image, mask = rng.integers(100, 140, (48, 40, 3), np.uint8), np.zeros((48, 40), np.uint8)
        top, left = rng.integers(20, size=2)
        image[top : top + 24, left : left + 18] = (220, 40, 40)
        mask[top : top + 24, left : left + 18] = 1
        write_image(root / f'images/{index}', image)
        write_png(root / f'masks/{index}', mask)
        images.append(image)
    return np.stack(images)


def make_scaled_writer(factor, dtype=np.uint16, write=write_png, **options):
    return lambda path, rgb: write(path, (rgb * float(factor)).astype(dtype), **options)


def make_config(root, options=None, **loader):
    dataset = {
        '_delete_': True, 'type': 'BaseSegDataset', 'data_root': str(root),
        'img_suffix': next(root.glob('images/*')).suffix,
        'data_prefix': {'img_path': 'images', 'seg_map_path': 'masks'},
        'metainfo': {'classes': ('background', 'red')},
        'pipeline': [{**LOADING[0], **loader}, LOADING[1], {'type': 'PackSegInputs'}],
    }  # fmt: skip
    datasets = {f'{split}_dataloader.dataset': dataset for split in ('train', 'val', 'test')}
    arguments = {'scenario.steps': 'joint', 'model.decode_head.num_classes': 2, **datasets}
    return make_three_step_config(root, {**arguments, **(options or {})}, 'mib')


def load_rgb_images(root):
    """Return the images of a directory as training reads them."""
    directory = make_directory_spec(root, CLASSES)
    inspection = apis.inspect(directory)
    assert inspection.problems == []
    source = build_dataset_index(directory.build_dataloader_config(LOADING)['dataset'], '--images')
    source.intensity_range = inspection.intensity_range
    return np.stack([sample['img'][..., ::-1] for sample in source.copy_with_pipeline()])


WRITERS = {
    '8 bits in 16': make_scaled_writer(1),
    '11-bit PNG': make_scaled_writer(8),
    '14-bit PNG': make_scaled_writer(64),
    '12-bit LZW TIFF': make_scaled_writer(16, write=write_tiff, compression='lzw'),
    '12-bit bands': make_scaled_writer(
        16, write=write_tiff, photometric='minisblack', planarconfig='contig'
    ),
    '12-bit planar': lambda path, rgb: write_tiff(
        path, rgb.transpose(2, 0, 1) * np.uint16(16), planarconfig='separate'
    ),
    '12-bit rotated': lambda path, rgb: write_tiff(
        path, np.rot90(rgb) * np.uint16(16), extratags=[(274, 'H', 1, 6)]
    ),
    'int32': make_scaled_writer(1024, np.int32, write_tiff),
    'float 0 to 1': make_scaled_writer(1 / 255, np.float32, write_tiff),
    'float64 0 to 255': make_scaled_writer(1, np.float64, write_tiff),
    'JPEG 2000': lambda path, rgb: Image.fromarray(rgb).save(path.with_suffix('.jp2')),
}


@pytest.mark.parametrize('encoding', WRITERS)
def test_loader_reads_color_as_8_bit_original(tmp_path, encoding):
    expected = write_scenes(tmp_path, WRITERS[encoding])
    np.testing.assert_array_equal(load_rgb_images(tmp_path), expected)


@pytest.mark.parametrize('seed', range(6))
def test_loader_uses_one_range_despite_dark_image_and_hot_pixel(tmp_path, seed):
    factor = 2 ** (3 + seed)
    expected = write_scenes(tmp_path, seed=seed)[..., 0]
    expected[1] //= 8
    for index, gray in enumerate(expected):
        samples = gray * np.uint16(factor)
        samples[0, 0] = 65535
        write_png(tmp_path / f'images/{index}', samples)
    expected[:, 0, 0] = 255
    np.testing.assert_array_equal(load_rgb_images(tmp_path)[..., 1], expected)


@pytest.mark.parametrize('offset', [-1000, 29000])
def test_loader_stretches_signed_and_narrow_ranges(tmp_path, offset):
    def write_image(path, rgb):
        samples = rgb[..., 0] + np.float32(offset)
        samples[0, :2] = np.nan, -9999
        write_tiff(path, samples)

    original = write_scenes(tmp_path, write_image)[:, 1:, :, 0]
    actual = load_rgb_images(tmp_path)[:, 1:, :, 0]
    np.testing.assert_allclose(actual, (original - 100.0) * 255 / 120, atol=1.5)


def test_learn_stores_prints_and_reuses_intensity_range(tmp_path, small_backbone, capsys):
    writers = {'8': write_png, '11': WRITERS['11-bit PNG'], '16': make_scaled_writer(256)}
    for name, writer in writers.items():
        write_scenes(tmp_path / name, writer)
    arguments = {
        **small_backbone,
        'size': 64,
        'options': {**small_backbone['options'], 'log_level': 'INFO'},
    }
    for name in ('8', '11'):
        apis.learn(
            make_directory_spec(tmp_path / name, CLASSES), tmp_path / f'{name}.pth', **arguments
        )
    model = tmp_path / '11.pth'
    assert '0 (black) to 2048 (white)' in capsys.readouterr().out
    assert Checkpoint.load(model).dataset_meta['intensity_range'] == [0, 2048]
    assert_same_weights(model, tmp_path / '8.pth')

    for name in ('8', '11'):
        apis.predict(model, tmp_path / name / 'images', tmp_path / name / 'out')
    assert load_masks(tmp_path / '8/out').any()
    np.testing.assert_array_equal(load_masks(tmp_path / '8/out'), load_masks(tmp_path / '11/out'))
    failures = apis.predict(model, tmp_path / '16/images', tmp_path / '16/out').failures
    assert len(failures) == 4 and all('range is 0 to 2048' in text for text in failures.values())
    with pytest.raises(InputError, match='range is 0 to 2048'):
        apis.learn(make_directory_spec(tmp_path / '16', CLASSES), model, start=model)
    with pytest.raises(InputError, match='range is 0 to 2048'):
        apis.test_folder(model, make_directory_spec(tmp_path / '16', CLASSES), tmp_path / 'test')


def test_explicit_intensity_range_clips_in_learn_and_predict(tmp_path, small_backbone):
    write_scenes(tmp_path, make_scaled_writer(16), count=2)
    options = {**small_backbone['options'], 'intensity_range': (1600, 2400)}
    arguments = {**small_backbone, 'size': 64, 'options': options}
    apis.learn(make_directory_spec(tmp_path, CLASSES), tmp_path / 'm.pth', **arguments)
    assert Checkpoint.load(tmp_path / 'm.pth').dataset_meta['intensity_range'] == [1600, 2400]
    assert len(apis.predict(tmp_path / 'm.pth', tmp_path / 'images', tmp_path / 'out').masks) == 2


def test_train_scales_12_bit_images_with_default_loader(tmp_path):
    for name, writer in (('8', write_png), ('12', make_scaled_writer(16))):
        write_scenes(tmp_path / name, writer)
        apis.train(make_config(tmp_path / name), tmp_path / name / 'run')
    assert_same_weights(tmp_path / '8/run/step_0.pth', tmp_path / '12/run/step_0.pth')
    notes = apis.export(tmp_path / '12/run/step_0.pth', tmp_path / 'export').notes
    assert any('0 (black) to 4096 (white)' in note for note in notes)


@pytest.mark.parametrize('band_count', [3, 4])
def test_predict_uses_config_loader(tmp_path, band_count):
    def write_image(path, rgb):
        bands = np.dstack([rgb, rgb[..., 0]])[..., :band_count] * np.float32(200)
        write_tiff(path, bands)

    write_scenes(tmp_path, write_image)
    options = {
        'train_cfg.max_iters': 25,
        'model.backbone.in_channels': band_count,
        'model.data_preprocessor.mean': None,
        'model.data_preprocessor.std': None,
        'model.data_preprocessor.bgr_to_rgb': False,
    }
    config = make_config(tmp_path, options, color_type='unchanged')
    assert apis.inspect(config).problems == []
    apis.train(config, tmp_path / 'run')
    model = tmp_path / 'run/step_0.pth'
    apis.test(config, model, tmp_path / 'test', out=tmp_path / 'tested')
    assert not apis.predict(model, tmp_path / 'images', tmp_path / 'out', overlays=True).failures
    assert load_masks(tmp_path / 'out').any()
    np.testing.assert_array_equal(load_masks(tmp_path / 'out'), load_masks(tmp_path / 'tested'))
    metrics = apis.test_folder(model, make_directory_spec(tmp_path, CLASSES), tmp_path / 'dir')
    assert metrics['iou']['red'] > 50


def test_predict_reads_or_reports_every_image_format(closed_form_checkpoint, tmp_path):
    image, directory = Image.new('RGB', (32, 32), 'red'), tmp_path / 'images'
    directory.mkdir()
    for name in ('a.avif', 'b.jp2', 'converted.jpg'):
        image.save(directory / name)
    for name in ('pages.tif', 'frames.gif'):
        image.save(directory / name, save_all=True, append_images=[Image.new('RGB', (32, 32))])
    for name in ('phone.HEIC', 'converted.heic'):
        (directory / name).write_bytes(b'\0\0\0\x18ftypheic' + bytes(64))
    with tifffile.TiffWriter(directory / 'overviews.tif') as file:
        file.write(np.asarray(image))
        file.write(np.asarray(image)[::2, ::2], subfiletype=1)
    result = apis.predict(closed_form_checkpoint, directory, tmp_path / 'out')
    failures = {path.stem: text for path, text in result.failures.items()}
    # Pillow decodes AVIF from version 11.3 on.
    assert {path.stem for path in result.masks} | {'a'} == {'a', 'b', 'converted', 'overviews'}
    assert len(result.masks) + len(failures) == 7
    assert 'has 2 pages' in failures['pages'] and 'has 2 pages' in failures['frames']
    assert 'format is not supported' in failures['phone']


def test_inspect_and_learn_reject_extreme_aspect_ratio(tmp_path, small_backbone):
    write_scenes(tmp_path)
    for name in ('images', 'masks'):
        write_png(tmp_path / name / '0', np.ones((12, 20000), np.uint8))
    message = '0.png is 20000x12, but the limit of the aspect ratio'
    assert message in apis.inspect(make_directory_spec(tmp_path, CLASSES)).problems[0]
    with pytest.raises(InputError, match=message):
        apis.learn(make_directory_spec(tmp_path, CLASSES), tmp_path / 'm.pth', **small_backbone)

    config = make_config(tmp_path)
    resize = {'type': 'Resize', 'scale': (64, 64), 'keep_ratio': True}
    config.train_dataloader.dataset.pipeline.insert(2, resize)
    assert '0.png does not pass through the pipeline' in apis.inspect(config).problems[0]
    with pytest.raises(InputError, match=r'0\.png does not pass through the pipeline'):
        apis.train(config, tmp_path / 'run')


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (
            {'train_dataloader.dataset.pipeline.1.reduce_zero_label': True},
            'reduce_zero_label=True, but the dataset',
        ),
        ({'model.decode_head.num_classes': 5}, 'set num_classes=2'),
    ],
)
def test_inspect_reports_what_train_rejects(tmp_path, options, message):
    write_scenes(tmp_path)
    config = apis.load_config(make_config(tmp_path), options)
    assert message in apis.inspect(config).problems[0]
    with pytest.raises(InputError, match=message):
        apis.train(config, tmp_path / 'run')


def test_inspect_reports_truncated_image_of_config(tmp_path):
    write_scenes(tmp_path)
    path = tmp_path / 'images/2.png'
    path.write_bytes(path.read_bytes()[:2000])
    assert '2.png cannot be read' in apis.inspect(make_config(tmp_path)).problems[0]


def test_grayscale_loader_scales_12_bit_images(tmp_path):
    write_scenes(tmp_path, lambda path, rgb: write_png(path, rgb[..., 0] * np.uint16(16)))
    config = make_config(tmp_path, color_type='grayscale')
    (sample, *_) = ScenarioData(config.to_dict()).get_train_samples(0)
    image = sample.source.copy_with_pipeline(config.train_dataloader.dataset.pipeline[:1])[0]['img']
    assert image.shape == (48, 40) and image.max() >= 200


def test_inspect_rejects_two_band_tiff(tmp_path):
    def write_bands(path, rgb):
        write_tiff(
            path, rgb[..., :2].astype(np.float32), photometric='minisblack', planarconfig='contig'
        )

    write_scenes(tmp_path, write_bands, count=1)
    assert (
        'neither gray nor RGB' in apis.inspect(make_directory_spec(tmp_path, CLASSES)).problems[0]
    )
