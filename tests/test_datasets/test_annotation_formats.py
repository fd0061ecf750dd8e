"""Every labeling tool's export reads like the masks of the same labels, or is rejected by name."""

import json
import re
import shutil
from pathlib import Path

import annotation_writers as writers
import cv2
import numpy as np
import pytest
from annotation_writers import BOXES, HEIGHT, WIDTH, WRITERS, draw_mask, save_image, write_text
from helpers import ROOT, assert_same_weights
from mmengine.registry import init_default_scope
from mmseg.registry import DATASETS

import mmcsseg_cli
from mmcsseg import InputError, apis
from mmcsseg.datasets import UniformClassDataset
from mmcsseg.ops import ANY_OLD, IGNORE

LOADING = [{'type': 'LoadImageFromFile'}, {'type': 'LoadAnnotations'}]
FORMATS = ('coco_polygons', 'labelme', 'yolo', 'cvat', 'roboflow', 'class_directories')
EXPECTED = {stem: draw_mask(stem) for stem in BOXES}


@pytest.fixture
def images(tmp_path):
    return writers.write_images(tmp_path)


def load_labels(data):
    assert apis.inspect(data).problems == []
    dataset = DATASETS.build(data.build_dataloader_config(LOADING)['dataset'])
    return {Path(sample['img_path']).stem: sample['gt_seg_map'] for sample in dataset}


def get_only_problem(data):
    try:
        (problem,) = apis.inspect(data).problems
    except InputError as error:
        return str(error)
    return problem


def edit_json(path, keys, value):
    content = parent = json.loads(path.read_text())
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    path.write_text(json.dumps(content))


@pytest.mark.parametrize('format_name', WRITERS)
def test_formats_give_same_masks(images, tmp_path, format_name):
    data = apis.Folder(images, WRITERS[format_name](tmp_path))
    paths = sorted(tmp_path.rglob('*'))

    np.testing.assert_equal(load_labels(data), EXPECTED)
    assert data.label_mapping.classes == ('background', 'crack', 'rust')
    assert sorted(tmp_path.rglob('*')) == paths


def test_formats_give_same_learned_model(images, small_backbone, tmp_path):
    for stem, mask in EXPECTED.items():
        save_image(mask, tmp_path / f'masks/{stem}.png')
    options = {**small_backbone, 'size': 64}
    data = apis.Folder(images, tmp_path / 'masks', '0=background,1=crack,2=rust')
    expected_values = apis.learn(data, tmp_path / 'masks.pth', **options)

    for name in FORMATS:
        data = apis.Folder(writers.write_images(tmp_path / name), WRITERS[name](tmp_path / name))
        assert apis.learn(data, tmp_path / f'{name}.pth', **options) == expected_values
        assert_same_weights(tmp_path / f'{name}.pth', tmp_path / 'masks.pth')


def test_manual_goes_from_export_to_prediction(images, small_backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writers.write_coco(tmp_path)
    shutil.copy(images.rename('photos') / 'a.png', 'new.png')
    page = (ROOT / 'docs/annotations.md').read_text(encoding='utf-8')
    commands, program = re.findall(r'```\w+\n(.*?)```', page, re.DOTALL)
    inspect_arguments, learn_arguments = (line.split()[1:] for line in commands.splitlines())
    learn_arguments += [f'--{key}={small_backbone[key]}' for key in ('backbone', 'weights', 'size')]
    learn_arguments += [
        '--cfg-options',
        *(f'{k}={v}' for k, v in small_backbone['options'].items()),
    ]

    assert mmcsseg_cli.main(inspect_arguments) == mmcsseg_cli.main(learn_arguments) == 0
    variables = {}
    exec(program, variables)

    assert list(variables['areas']) == ['background', 'crack', 'rust']
    assert (variables['mask'] == EXPECTED['a']).mean() > 0.9
    # These masks have no crack.
    split = write_text(tmp_path / 'split.txt', 'c\n')
    test_arguments = ['test', 'model.pth', *inspect_arguments[1:], f'--split={split}']
    assert mmcsseg_cli.main(test_arguments) == 0


def test_slanted_polygon_agrees_within_one_pixel(images, tmp_path):
    points = np.array([[5.3, 7.8], [58.6, 3.2], [40.1, 44.7], [30.4, 20.5]])
    coco, labelme, yolo = (WRITERS[name](tmp_path) for name in FORMATS[:3])
    edit_json(coco, ('annotations', 4, 'segmentation'), [points.ravel().tolist()])
    edit_json(labelme / 'c.json', ('shapes', 0, 'points'), points.tolist())
    write_text(yolo / 'c.txt', f'1 {" ".join(map(str, (points / (WIDTH, HEIGHT)).ravel()))}')
    centers = ((x + 0.5, y + 0.5) for y, x in np.ndindex(HEIGHT, WIDTH))
    distances = np.array([cv2.pointPolygonTest(np.float32(points), xy, True) for xy in centers])

    for masks in (coco, labelme, yolo):
        labels = load_labels(apis.Folder(images, masks))['c'].ravel()
        assert (labels[distances > 2**0.5] == 2).all() and not labels[distances < -(2**0.5)].any()


@pytest.mark.parametrize('format_name', FORMATS)
@pytest.mark.parametrize(
    ('flags', 'labels'),
    [
        ({'classes': '7=Rust'}, [0, 0, 1]),
        ({'classes': '7=rust', 'others': 'unlabelled'}, [ANY_OLD, ANY_OLD, 0]),
        ({'classes': '0=bg,7=rust', 'others': 'ignore'}, [0, IGNORE, 1]),
        ({'ignore': 'crack'}, [0, IGNORE, 1]),
    ],
)
def test_flags_select_categories_by_name(images, tmp_path, format_name, flags, labels):
    data = apis.Folder(images, WRITERS[format_name](tmp_path), **flags)
    mapping = data.label_mapping

    expected = {stem: np.array(labels)[mask] for stem, mask in EXPECTED.items()}
    np.testing.assert_equal(load_labels(data), expected)
    assert mapping.get_value_and_color(mapping.classes[-1])[0] == (7 if 'classes' in flags else 2)


@pytest.mark.parametrize('format_name', ['cvat_masks', 'class_directories'])
def test_masks_named_by_value_are_read_by_value(images, tmp_path, format_name):
    if format_name == 'cvat_masks':
        masks, classes = WRITERS[format_name](tmp_path), '0=background,#fa3253=rust,#34d1b7=crack'
    else:
        masks, classes = tmp_path / 'masks', '0=background,1=crack,2=rust'
        for stem, mask in EXPECTED.items():
            save_image(mask, masks / ('crack' if stem == 'a' else 'rust') / f'{stem}.png')

    np.testing.assert_equal(load_labels(apis.Folder(images, masks, classes)), EXPECTED)


PATCH = writers.encode_png(np.eye(4, dtype=np.uint8))


@pytest.mark.parametrize(
    ('shape_type', 'points', 'inside', 'outside', 'area'),
    [
        ('rectangle', [[19, 14], [10, 5]], (10, 5), (9, 5), 100),
        ('oriented_rectangle', [[20, 0], [40, 20], [20, 40], [0, 20]], (20, 2), (2, 2), 841),
        ('circle', [[0, 24], [12, 40]], (19, 24), (19, 40), 660),
        ('line', [[10, 20], [49, 20]], (30, 21), (30, 22), 120),
        ('linestrip', [[10, 10], [30, 10], [30, 30]], (31, 25), (20, 20), 123),
        ('mask', [[10, 20], [13, 23]], (12, 22), (12, 21), 4),
    ],
)
def test_labelme_draws_shape_type(images, tmp_path, shape_type, points, inside, outside, area):
    shapes = [
        {'label': 'crack', 'shape_type': shape_type, 'points': points, 'mask': PATCH},
        {'label': 'landmark', 'shape_type': 'point', 'points': [[60, 40]]},
        {'label': '__ignore__', 'shape_type': 'rectangle', 'points': [[60, 0], [63, 3]]},
    ]
    path = writers.write_labelme_file(tmp_path / 'labelme/a.json', shapes)

    (labels,) = load_labels(apis.Folder(images, path.parent, line_width=3)).values()
    assert labels[inside[::-1]] == 1 and labels[outside[::-1]] == labels[40, 60] == 0
    assert (labels == 1).sum() == pytest.approx(area, rel=0.05)
    assert (labels == IGNORE).sum() == 16


def test_labelme_pairs_renamed_file_by_image_path(images, tmp_path):
    masks = writers.write_labelme(tmp_path)
    (masks / 'a.json').rename(masks / 'export-1.json')

    np.testing.assert_equal(load_labels(apis.Folder(images, masks)), EXPECTED)


def test_coco_pairs_repeated_names_by_directory(tmp_path):
    images, masks = writers.write_images(tmp_path), writers.write_coco(tmp_path)
    for index, stem in enumerate(BOXES):
        (images / stem).mkdir()
        (images / f'{stem}.png').rename(images / stem / '0.png')
        edit_json(masks, ('images', index, 'file_name'), f'/home/other/{stem}/0.png')
    shutil.copytree(images / 'a', images / 'unlisted')

    assert apis.inspect(apis.Folder(images, masks)).images == {0: len(BOXES)}
    np.testing.assert_equal(load_labels(apis.Folder(images / 'b', masks)), {'0': EXPECTED['b']})


def test_coco_category_zero_is_not_the_background(images, tmp_path):
    masks = writers.write_coco(tmp_path)
    edit_json(masks, ('annotations', 4, 'category_id'), 0)

    assert apis.Folder(images, masks).label_mapping.names == {1: 'all', 2: 'crack', 3: 'rust'}


@pytest.mark.parametrize(
    ('format_name', 'path', 'old', 'new'),
    [
        ('yolo', 'labels/c.txt', '1 ', '0 '),
        ('labelme', 'labelme/c.json', 'rust', 'crack'),
        ('coco_polygons', 'coco.json', '2,\n   "category_id": 2', '2, "category_id": 1'),
    ],
)
def test_inspect_rereads_edited_annotations(images, tmp_path, format_name, path, old, new):
    data = apis.Folder(images, WRITERS[format_name](tmp_path))
    assert [count.images for count in apis.inspect(data).classes] == [4, 2, 3]
    write_text(tmp_path / path, (tmp_path / path).read_text().replace(old, new, 1))

    assert [count.images for count in apis.inspect(data).classes] == [4, 3, 2]


@pytest.mark.parametrize(
    ('format_name', 'path', 'convert'),
    [
        ('coco_polygons', 'coco.json', lambda text: re.sub(r'(id": \d+)', r'\1.0', text)),
        ('roboflow', 'images/_classes.csv', lambda text: re.sub('(.+), (.+)', r'\2;x;\1', text)),
        ('cvat', 'cvat/labelmap.txt', str),
        ('yolo', 'labels/a.txt', str),
        ('labelme', 'labelme/a.json', str),
    ],
)
def test_formats_accept_resaved_files(images, tmp_path, format_name, path, convert):
    data = apis.Folder(images, WRITERS[format_name](tmp_path))
    text = convert((tmp_path / path).read_text())
    (tmp_path / path).write_text(text, encoding='utf-8-sig', newline='\r\n')

    np.testing.assert_equal(load_labels(data), EXPECTED)


def test_uniform_class_dataset_reads_annotations(images, tmp_path):
    pipeline = [*LOADING, {'type': 'RandomCrop', 'crop_size': 8}]
    config = {'type': 'MaskFolder', 'images': images, 'masks': writers.write_coco(tmp_path)}
    init_default_scope('mmseg')
    dataset = UniformClassDataset({**config, 'pipeline': pipeline})

    assert list(map(len, dataset.items_by_class)) == [4, 2, 3]


SEGMENTATION = ('annotations', 1, 'segmentation')
ENTRY = r'annotations\[1\] \(id 2\) in .*coco.json'
BOX_ANNOTATION = {'image_id': 0, 'category_id': 1, 'bbox': [1, 1, 5, 5], 'segmentation': []}
INVALID_JSON_VALUES = [
    ('coco.json', SEGMENTATION, [[1, 2, 30, 40]], f'{ENTRY} has 2 points'),
    ('coco.json', SEGMENTATION, [[1, 2, 30, 40, 99, 3]], rf'{ENTRY} has the point \(99, 3\)'),
    ('coco.json', SEGMENTATION, [[1, 2, 30, 40, None, 3]], rf'{ENTRY} has the point \(nan'),
    ('coco.json', SEGMENTATION, [[1, 2, 30, 40, 9]], f'{ENTRY} .* not pairs of numbers'),
    ('coco.json', SEGMENTATION, 'text', f'{ENTRY} .* neither'),
    ('coco.json', SEGMENTATION, [], f'{ENTRY} has no segmentation'),
    ('coco.json', SEGMENTATION, {'size': [48, 64], 'counts': [5, 5]}, f'{ENTRY} has RLE counts'),
    ('coco.json', SEGMENTATION, {'size': [48, 64], 'counts': '5o'}, f'{ENTRY} has RLE counts'),
    ('coco.json', SEGMENTATION, {'size': [10**6] * 2, 'counts': '5'}, f'{ENTRY} .* the limit'),
    ('coco.json', ('annotations', 1, 'category_id'), 9, f'{ENTRY} has the category_id 9'),
    ('coco.json', ('annotations', 1, 'image_id'), 9, f'{ENTRY} has the image_id 9'),
    ('coco.json', ('annotations',), [BOX_ANNOTATION], 'coco.json has only bounding boxes'),
    ('coco.json', ('images', 1, 'id'), 0, r'images\[1\] in .*coco.json repeats the id 0'),
    ('coco.json', ('images', 1, 'file_name'), None, r'coco.json .* images\[1\].file_name'),
    ('coco.json', ('images', 1, 'file_name'), 'bb.png', 'b.png has no annotations.*nearest.* bb'),
    ('coco.json', ('images', 1, 'width'), 32, 'b.png .*coco.json states the size 32x48, .* 64x48'),
    ('coco.json', ('images', 1, 'width'), 10**9, 'b.png .*coco.json .* limit is 80,000,000'),
    ('labelme/a.json', ('shapes', 1, 'points'), [[1, 2], [3, 4]], r'\[1\] .*a.json has 2 points'),
    ('labelme/a.json', ('shapes', 1, 'points', 0), [-9, 2], r'\[1\] .*a.json has the point \(-9'),
    ('labelme/a.json', ('shapes', 1, 'shape_type'), 'cuboid', r"\[1\] .*a.json .* 'cuboid'"),
    ('labelme/a.json', ('shapes', 1, 'shape_type'), 'mask', r'\[1\] .*a.json .* not a base64'),
    ('labelme/a.json', ('shapes', 1, 'label'), None, r'a.json .* shapes\[1\].label'),
    ('labelme/a.json', ('shapes', 1, 'label'), ' ', r'a.json .* shapes\[1\].label'),
    ('labelme/a.json', ('imageHeight',), 10**9, 'a.json states .* the limit'),
]


@pytest.mark.parametrize(('path', 'keys', 'value', 'message'), INVALID_JSON_VALUES)
def test_inspect_names_invalid_json_entry(images, tmp_path, path, keys, value, message):
    masks = WRITERS['coco_polygons' if path == 'coco.json' else 'labelme'](tmp_path)
    edit_json(tmp_path / path, keys, value)

    assert re.search(message, get_only_problem(apis.Folder(images, masks)))


INVALID_FILES = [
    ('coco_polygons', 'coco.json', '{"images": [\n}', 'coco.json is not valid JSON .*line 2'),
    ('coco_polygons', 'coco.json', '[]', 'coco.json is not a valid COCO file'),
    ('labelme', 'labelme/a.json', '{"shapes": ', 'a.json is not valid JSON'),
    ('yolo', 'labels/b.txt', '\n7 0 0 1 0 1 1', "Line 2 of .*b.txt begins with '7'.*data.yaml"),
    ('yolo', 'labels/b.txt', '0 0 0 1 1', 'Line 1 of .*b.txt is a bounding box or a polygon of 2'),
    ('yolo', 'labels/b.txt', '0 0 0 30 0 1 1', 'Line 1 of .*b.txt has the point .* outside'),
    ('yolo', 'labels/b.txt', '0 0 0 0,5 0 1 1', 'Line 1 of .*b.txt .* not pairs of numbers'),
    ('yolo', 'labels/emty.txt', '', 'empty.png has no annotations.*nearest.*emty.txt'),
    ('yolo', 'data.yaml', 'names: [a', 'data.yaml is not valid YAML'),
    ('yolo', 'data.yaml', 'nc: 2', 'data.yaml must list the classes'),
    ('cvat', 'cvat/labelmap.txt', 'crack:1;2;3::', 'Line 1 of .*labelmap.txt'),
    ('cvat', 'cvat/labelmap.txt', 'a:1,2,3::\nb:1,2,3::', '#010203 to both a and b'),
    ('roboflow', 'images/_classes.csv', 'filename, a\nb.jpg, 1', '_classes.csv has no rows'),
]


@pytest.mark.parametrize(('format_name', 'path', 'text', 'message'), INVALID_FILES)
def test_inspect_names_invalid_file(images, tmp_path, format_name, path, text, message):
    masks = WRITERS[format_name](tmp_path)
    write_text(tmp_path / path, text)

    assert re.search(message, get_only_problem(apis.Folder(images, masks)))


@pytest.mark.parametrize(
    ('format_name', 'path', 'message'),
    [
        ('cvat', 'cvat/SegmentationClass/b.png', 'b.png holds 100, which .*labelmap.txt does not'),
        ('class_directories', 'classes/rust/b.png', 'b.png holds both 100 and 200'),
    ],
)
def test_inspect_names_mask_with_unknown_value(images, tmp_path, format_name, path, message):
    masks = WRITERS[format_name](tmp_path)
    save_image(draw_mask('b') * 100, tmp_path / path)

    assert re.search(message, get_only_problem(apis.Folder(images, masks)))


def test_inspect_rejects_yolo_boxes(images, tmp_path):
    masks = writers.write_yolo(tmp_path)
    for path in masks.iterdir():
        write_text(path, '0 0.5 0.5 0.2 0.2\n')

    assert 'have only bounding boxes' in get_only_problem(apis.Folder(images, masks))


def test_inspect_lists_categories_for_unknown_class(images, tmp_path):
    data = apis.Folder(images, writers.write_labelme(tmp_path), '1=crak')

    assert re.search('pixel of crak; .* are crack, rust', get_only_problem(data))


def test_inspect_does_not_take_splits_for_classes(images, tmp_path):
    save_image(draw_mask('c'), tmp_path / 'masks/train/c.png')

    assert 'add --classes' in get_only_problem(apis.Folder(images, tmp_path / 'masks'))
