"""Each common way of saving a dataset reads like the canonical one, or is rejected with a fix."""

import shutil
import unicodedata

import numpy as np
import pytest
from helpers import assert_same_weights, make_directory_spec
from mmseg.registry import DATASETS
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.datasets.io.images import MAX_PIXELS

CLASSES = '0=background,1=road,2=car'
COLORS = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 250]] + [[255, 255, 255]] * 253, np.uint8)
LOADING = [{'type': 'LoadImageFromFile'}, {'type': 'LoadAnnotations'}]


@pytest.fixture
def root(tmp_path):
    rng = np.random.default_rng(0)
    for name in ('images', 'masks'):
        (tmp_path / name).mkdir()
    for stem in 'abc':
        gray = rng.integers(256, size=(12, 20), dtype=np.uint8)
        Image.fromarray(gray).convert('RGB').save(tmp_path / f'images/{stem}.png')
        Image.fromarray(rng.choice([0, 1, 2, 255], (12, 20)).astype(np.uint8)).save(
            tmp_path / f'masks/{stem}.png'
        )
    return tmp_path


def load_samples(root, classes=CLASSES, **flags):
    directory = make_directory_spec(root, classes, **flags)
    assert apis.inspect(directory).problems == []
    dataset = DATASETS.build(directory.build_dataloader_config(LOADING)['dataset'])
    return [(sample['img'].tolist(), sample['gt_seg_map'].tolist()) for sample in dataset]


def convert_files(directory, convert, suffix='.png', **options):
    for path in list(directory.iterdir()):
        image = convert(np.asarray(Image.open(path)))
        path.unlink()
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
            path.with_suffix(suffix), **options
        )


def make_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(colors, np.uint8).tobytes())
    return image


def make_rotation_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


MASK_ENCODINGS = {
    'palette': lambda m: make_palette_image(m, COLORS),
    'optimized palette': lambda m: make_palette_image(
        np.minimum(m, 3), [[v] * 3 for v in (0, 1, 2, 255)]
    ),
    'gray with alpha': lambda m: Image.fromarray(m).convert('LA'),
    'transparent background': lambda m: np.dstack([m, (m > 0) * np.uint8(255)]),
    '16-bit': lambda m: m.astype(np.uint16),
    '16-bit, widened': lambda m: m.astype(np.uint16) * 257,
    'equal RGB': lambda m: Image.fromarray(m).convert('RGB'),
    'equal RGBA': lambda m: Image.fromarray(m).convert('RGBA'),
}


@pytest.mark.parametrize('encoding', MASK_ENCODINGS)
def test_mask_folder_reads_mask_encodings(root, encoding):
    expected = load_samples(root)
    convert_files(root / 'masks', MASK_ENCODINGS[encoding])
    assert load_samples(root) == expected


@pytest.mark.parametrize('convert', [lambda m: COLORS[m], MASK_ENCODINGS['palette']])
def test_mask_folder_reads_color_masks(root, convert):
    expected = load_samples(root)
    convert_files(root / 'masks', convert)
    assert load_samples(root, '#000000=background,#FF0000=road,#0000fa=car') == expected


@pytest.mark.parametrize('white_value', [1, 255])
def test_mask_folder_reads_1_bit_masks(root, white_value):
    convert_files(root / 'masks', lambda m: (m == 1) * np.uint8(white_value))
    expected = load_samples(root, f'0=background,{white_value}=road')
    convert_files(root / 'masks', lambda m: m > 0)
    assert load_samples(root, f'0=background,{white_value}=road') == expected


@pytest.mark.parametrize(
    ('convert', 'suffix'),
    [
        (lambda p: p[..., 0], '.png'),
        (lambda p: p[..., 0].astype(np.uint16) * 257, '.png'),
        (lambda p: Image.fromarray(p).convert('RGBA'), '.PNG'),
        (lambda p: Image.fromarray(p).convert('CMYK'), '.Tif'),
        (lambda p: p, '.BMP'),
    ],
)
def test_mask_folder_reads_image_encodings(root, convert, suffix):
    expected = load_samples(root)
    convert_files(root / 'images', convert, suffix)
    assert load_samples(root) == expected


def test_mask_folder_reads_cmyk_jpeg(root):
    expected = load_samples(root)
    convert_files(
        root / 'images', lambda p: Image.fromarray(p).convert('CMYK'), '.JPG', quality=100
    )
    np.testing.assert_allclose(load_samples(root)[0][0], expected[0][0], atol=3)


@pytest.mark.parametrize('suffix', ['.png', '.tif', '.webp'])
def test_mask_folder_applies_exif_orientation(root, suffix):
    expected = load_samples(root)
    convert_files(root / 'images', np.rot90, suffix, exif=make_rotation_exif(), lossless=True)
    assert load_samples(root) == expected


@pytest.mark.parametrize('is_mirrored', [True, False])
def test_mask_folder_pairs_nested_names_and_skips_system_files(root, is_mirrored):
    expected = load_samples(root)
    for stem, name in zip('abc', ['z/a.v1.2', 'b c', 'y/x/cé 猫'], strict=True):
        mask = name if is_mirrored else unicodedata.normalize('NFD', name.rpartition('/')[2])
        for old, new in (
            (f'images/{stem}.png', f'images/{name}.png'),
            (f'masks/{stem}.png', f'masks/{mask}.PNG'),
        ):
            (root / new).parent.mkdir(parents=True, exist_ok=True)
            (root / old).rename(root / new)
    for system_file in (
        'images/.DS_Store',
        'images/._b c.png',
        'masks/._b c.png',
        'images/Thumbs.db',
    ):
        (root / system_file).write_bytes(b'\0\5\26\7')
    assert load_samples(root) == expected


@pytest.mark.parametrize(
    'text',
    [
        'a\r\nc\r\n',
        '\ufeffa\nc',
        '\n a \n\n\nc\t\n\n',
        'a.png\nc.JPG\n',
        'c\na\na\n',
        'images\\a.png\n./c\n',
    ],
)
def test_mask_folder_reads_split_file_variants(root, text):
    expected = load_samples(root)
    (root / 'split.txt').write_bytes(text.encode())
    (root / 'masks/b.png').unlink()
    assert load_samples(root, split=root / 'split.txt') == expected[::2]


def test_an_optimized_palette_is_read_as_its_greys_with_others_too(root):
    convert_files(root / 'masks', lambda m: (m == 2) * np.uint8(2))
    Image.new('L', (20, 12), 1).save(root / 'masks/a.png')
    expected = load_samples(root, '1=road', others='background')
    convert_files(root / 'masks', lambda m: make_palette_image(m > 0, [[0] * 3, [m.max()] * 3]))
    assert load_samples(root, '1=road', others='background') == expected


def test_classes_accept_whitespace(root):
    assert load_samples(root, ' 0 = Background , 1=road, 2 = car, ') == load_samples(root)
    assert (
        apis.inspect(make_directory_spec(root, '1=open road', others='ignore')).classes[0].name
        == 'open road'
    )


def test_learn_is_invariant_to_file_encoding(
    shapes_root, small_backbone, closed_form_checkpoint, tmp_path
):
    shutil.copytree(shapes_root / 'train', tmp_path, dirs_exist_ok=True)
    convert_files(tmp_path / 'masks', MASK_ENCODINGS['16-bit'], '.PNG')
    convert_files(tmp_path / 'images', np.rot90, '.png', exif=make_rotation_exif())
    apis.learn(
        make_directory_spec(tmp_path, '1 = disc, 2 = square', others='background'),
        tmp_path / 'm.pth',
        **small_backbone,
    )
    assert_same_weights(tmp_path / 'm.pth', closed_form_checkpoint)


def make_mask_converter(convert, *arguments):
    return lambda root: convert_files(root / 'masks', convert, *arguments)


def make_file_writer(name, data):
    return lambda root: (root / name).write_bytes(data)


INVALID_DATASETS = [
    (
        make_mask_converter(lambda m: np.where(m == 1, 1, 255).astype(np.uint8)),
        {'classes': '1=road', 'others': 'background'},
        'add 255=background',
    ),
    (
        make_mask_converter(lambda m: (m == 1) * np.uint8(255)),
        {'classes': '1=road', 'others': 'background'},
        'a.png, hold only 0 and 255.*255=road',
    ),
    (None, {'classes': '0=background,1=road'}, 'a.png holds 2.*2=NAME, or --others'),
    (make_mask_converter(lambda m: COLORS[m]), {}, 'a.png holds #0000fa, #ff0000.*#0000fa=NAME'),
    (make_mask_converter(lambda m: m, '.jpg'), {}, 'a.jpg is a JPEG.*PNG'),
    (make_mask_converter(lambda m: m[1:]), {}, 'a.png is 20x11, but its image a.png is 20x12'),
    (
        lambda root: convert_files(root / 'images', lambda p: p, '.jpg', exif=make_rotation_exif()),
        {},
        'a.jpg is 12x20 once its EXIF',
    ),
    (lambda root: (root / 'masks/b.png').unlink(), {}, 'b.png has no mask.*--split'),
    (
        lambda root: shutil.copy(root / 'images/a.png', root / 'images/a.jpg'),
        {},
        'a.jpg and .*a.png have the same stem',
    ),
    (
        lambda root: shutil.copy(root / 'masks/a.png', root / 'masks/a.tif'),
        {},
        'a.png and .*a.tif have the same stem',
    ),
    (None, {'classes': CLASSES + ',7=bus'}, 'has a pixel of 7=bus.*correct --classes'),
    (
        make_mask_converter(lambda m: np.dstack([m * 0, m])),
        {},
        'a.png is drawn only in its transparency',
    ),
    (
        make_mask_converter(lambda m: make_palette_image(m == 2, [[0] * 3, [128] * 3])),
        {'others': 'background'},
        'a.png has a palette, and may mean',
    ),
    (make_file_writer('images/b.png', b'not a image'), {}, 'b.png cannot be read'),
    (
        make_file_writer('split.txt', b'a\nzebra\n'),
        {'split': 'split.txt'},
        "Line 2 of split.txt names 'zebra'",
    ),
    (
        make_file_writer('split.txt', 'a\n'.encode('utf-16')),
        {'split': 'split.txt'},
        'save it as UTF-8',
    ),
    (None, {'classes': 'road,car'}, "--classes needs a value.*'road'"),
    (None, {'classes': '1=road 2=car'}, 'with commas between'),
    (None, {'classes': '1=road,1=car'}, 'the value 1 twice'),
    (None, {'ignore': 2}, 'both in --classes and'),
    (lambda root: shutil.rmtree(root / 'masks'), {}, 'masks does not exist: correct --masks'),
]


@pytest.mark.parametrize(('corrupt', 'flags', 'message'), INVALID_DATASETS)
def test_learn_rejects_invalid_dataset(root, small_backbone, monkeypatch, corrupt, flags, message):
    monkeypatch.chdir(root)
    if corrupt:
        corrupt(root)
    flags = {'classes': CLASSES, **flags}

    with pytest.raises(InputError, match=message):
        apis.learn(make_directory_spec(root, **flags), root / 'model.pth', **small_backbone)
    assert not list(root.glob('*model.pth*'))


def test_inspect_reports_image_over_pixel_limit(root):
    Image.new('1', (9000, MAX_PIXELS // 9000 + 1)).save(root / 'images/a.png')
    assert (
        'a.png has more than 80,000,000 pixels'
        in apis.inspect(make_directory_spec(root, CLASSES)).problems[0]
    )


def test_inspect_counts_and_lists_every_problem(root):
    (root / 'masks/a.png').unlink()
    Image.new('L', (3, 3)).save(root / 'masks/b.png')
    inspection = apis.inspect(make_directory_spec(root, CLASSES + ',9=bus'))
    mask = np.asarray(Image.open(root / 'masks/c.png'))
    assert [(c.images, c.pixels) for c in inspection.classes] == [
        *((1, (mask == v).sum()) for v in range(3)),
        (0, 0),
    ]
    assert len(inspection.problems) == 3 and all(
        problem in str(inspection) for problem in inspection.problems
    )


@pytest.mark.parametrize('seed', range(16))
def test_mask_folder_maps_random_values_in_each_encoding(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = np.sort(rng.choice(np.arange(1, 255), rng.integers(1, 9), replace=False))
    labels = np.resize(rng.permutation(len(values) + 1), rng.integers(3, 40, size=2))
    mask = np.append(0, values)[labels].astype(np.uint8)
    encodings = [encoding for name, encoding in MASK_ENCODINGS.items() if 'palette' not in name]
    for name, image in (('images', np.dstack([mask] * 3)), ('masks', mask)):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / 'a.png')
    convert_files(tmp_path / 'masks', encodings[seed % len(encodings)])
    classes = ','.join(['0=background', *(f'{value}=c{value}' for value in values)])
    assert load_samples(tmp_path, classes)[0][1] == labels.tolist()
