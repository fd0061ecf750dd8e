"""Class names and mask values are read as the user intends, or rejected with the cause."""

import io
from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from helpers import assert_same_weights, load_masks, make_directory_spec, make_three_step_config
from mmseg.registry import DATASETS
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.checkpoint.format import Checkpoint
from mmcsseg.continual import Step, parse_scenario

COLORS = {1: (220, 40, 40), 2: (40, 200, 40)}


def write_scenes(root, drawn, annotated, seed=0, count=6):
    """Write images with a rectangle for each label in `drawn`, and masks of those in `annotated`."""
    rng = np.random.default_rng(seed)
    for name in ('images', 'masks'):
        (root / name).mkdir(parents=True)
    for index in range(count):
        image, mask = rng.integers(100, 140, (48, 48, 3), np.uint8), np.zeros((48, 48), np.uint8)
        for label in drawn:
            top, left = rng.integers(24), (label - 1) * 24 + rng.integers(5)
            image[top : top + 22, left : left + 19] = COLORS[label]
            mask[top : top + 22, left : left + 19] = annotated.get(label, 0)
        Image.fromarray(image).save(root / f'images/{index}.png')
        Image.fromarray(mask).save(root / f'masks/{index}.png')
    return root


def inspect_mask(root, mask, classes, suffix='.png', **flags):
    """Inspect a dataset of one mask, and return each class's pixel count and the problems."""
    for name in ('images', 'masks'):
        (root / name).mkdir(exist_ok=True)
    if suffix == '.tif':
        tifffile.imwrite(root / 'masks/a.tif', mask)
    else:
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(
            root / 'masks/a.png'
        )
    Image.new('RGB', np.shape(mask)[1::-1]).save(root / 'images/a.png')
    inspection = apis.inspect(make_directory_spec(root, classes, **flags))
    return {entry.name: entry.pixels for entry in inspection.classes}, ' '.join(inspection.problems)


def draw_box(value=1, dtype=np.uint8):
    mask = np.zeros((40, 40), dtype)
    mask[10:20, 10:30] = value
    return mask


@pytest.fixture(scope='module')
def step_data(tmp_path_factory, small_backbone):
    """The data of two steps and a test set, and the arguments for a first step."""
    root = tmp_path_factory.mktemp('steps')
    write_scenes(root / 'first', [1], {1: 1}, count=4)
    write_scenes(root / 'second', [1, 2], {2: 2}, seed=1, count=12)
    write_scenes(root / 'test', [1, 2], {1: 1, 2: 2}, seed=2, count=3)
    arguments = {**small_backbone, 'size': 96}
    apis.learn(
        make_directory_spec(root / 'first', '0=background,1=red'), root / 'first.pth', **arguments
    )
    second = make_directory_spec(root / 'second', '0=background,2=green')
    apis.learn(second, root / 'second.pth', start=root / 'first.pth')
    return root, arguments


@pytest.mark.parametrize(
    ('first', 'second'), [('_background_', '_background_'), ('BG', 'background')]
)
def test_learn_accepts_background_spellings(step_data, tmp_path, first, second):
    (root, arguments), model = step_data, tmp_path / 'm.pth'
    apis.learn(make_directory_spec(root / 'first', f'0={first},1=red'), model, **arguments)
    values = apis.learn(
        make_directory_spec(root / 'second', f'0={second},2=green'), model, start=model
    )
    assert values == {first: 0, 'red': 1, 'green': 2}
    assert_same_weights(model, root / 'second.pth')
    metrics = apis.test_folder(
        model, make_directory_spec(root / 'test', '0=bkg,1=red,2=green'), tmp_path / 'test'
    )
    assert min(metrics['iou'].values()) > 50


@pytest.mark.parametrize('name', ['__background__', 'Back-ground', 'bg', '背景'])
def test_parse_scenario_finds_background_spellings(name):
    assert parse_scenario(['a', name, 'b'], '1-1').background == name


def test_scenario_accepts_checkpoint_with_undeclared_background():
    classes, steps = ['bg', 'a', 'b'], [['bg', 'a'], ['b']]
    trained = parse_scenario(classes, steps, background=None)
    assert parse_scenario(classes, steps).find_mismatch(trained, 0) is None
    assert 'scenario.background=None' in parse_scenario(classes, 'joint').find_mismatch(trained, 0)


def test_learn_migrates_checkpoint_with_undeclared_background(step_data, tmp_path):
    (root, arguments), model = step_data, tmp_path / 'm.pth'
    apis.learn(make_directory_spec(root / 'first', '0=_background_,1=red'), model, **arguments)
    # Release 0.3.0 stored this scenario.
    checkpoint = Checkpoint.load(model)
    scenario = replace(checkpoint.scenario, steps=(Step(('red', '_background_')),), background=None)
    replace(checkpoint, scenario=scenario).save(model)
    apis.learn(make_directory_spec(root / 'second', '0=_background_,2=green'), model, start=model)
    assert_same_weights(model, root / 'second.pth')


def test_learn_rejects_known_class_that_covers_other_old_classes(step_data, tmp_path):
    (root, arguments), model, out = step_data, tmp_path / 'm.pth', tmp_path / 'out.pth'
    apis.learn(make_directory_spec(root / 'first', '0=wall,1=red'), model, **arguments)
    ambiguous = make_directory_spec(root / 'second', '0=wall,2=green')
    with pytest.raises(InputError, match=r"ambiguous.*'wall' covers 82%.*mostly 'red'"):
        apis.learn(ambiguous, out, start=model)
    assert not out.exists()
    assert 'green' in apis.learn(ambiguous, out, start=model, options={'trust_masks': True})
    without_red = make_directory_spec(
        write_scenes(tmp_path / 'green', [2], {2: 2}), '0=wall,2=green'
    )
    assert 'green' in apis.learn(without_red, tmp_path / 'green.pth', start=model)


def test_learn_rejects_background_under_a_new_name(step_data, tmp_path):
    root, _ = step_data
    renamed = make_directory_spec(root / 'second', '0=void,2=green')
    with pytest.raises(InputError, match=r"ambiguous.*'void' covers 82%.*mostly 'background'"):
        apis.learn(renamed, tmp_path / 'm.pth', start=root / 'first.pth')


def test_learn_accepts_dominant_class_if_unannotated_pixels_are_marked(step_data, tmp_path):
    (root, arguments), model = step_data, tmp_path / 'm.pth'
    apis.learn(make_directory_spec(root / 'first', '0=wall,1=red'), model, **arguments)
    scenes = write_scenes(tmp_path / 'marked', [1, 2], {2: 2})
    for path in scenes.glob('masks/*'):
        mask = np.array(Image.open(path))
        mask[-2:] = 9
        Image.fromarray(mask).save(path)
    marked = make_directory_spec(scenes, '0=wall,2=green', others='unlabelled')
    assert 'green' in apis.learn(marked, model, start=model)


def test_inspect_rejects_edges_with_one_intermediate_level(tmp_path):
    mask = np.zeros((40, 40), np.uint8)
    mask[:, 10:14], mask[:, 11:13] = 128, 255
    assert 'anti-aliasing' in inspect_mask(tmp_path, mask, '255=crack', others='background')[1]
    mask[:, 10:14], mask[:, 11:13] = 1, 2
    assert not inspect_mask(tmp_path, mask, '2=crack', others='background')[1]


@pytest.mark.parametrize(
    ('name', 'options', 'is_lossy'),
    [
        ('0.webp', {}, True),
        ('0.tif', {'compression': 'jpeg'}, True),
        ('0.webp', {'lossless': True}, False),
    ],
)
def test_inspect_rejects_lossy_masks_of_small_values(tmp_path, name, options, is_lossy):
    path = write_scenes(tmp_path, [1], {1: 1}, count=1) / 'masks/0.png'
    Image.open(path).save(path.with_name(name), **options)
    path.unlink()
    problems = apis.inspect(make_directory_spec(tmp_path, '0=background,1=red')).problems
    assert any('lossy' in problem for problem in problems) == is_lossy


@pytest.mark.parametrize('name', ['Red', 'ＲＥＤ', 'red_'])
def test_learn_rejects_other_spelling_of_known_class(step_data, tmp_path, name):
    root, _ = step_data
    directory = make_directory_spec(root / 'first', f'0=background,1={name}')
    with pytest.raises(InputError, match="differs from the class 'red' only in case"):
        apis.learn(directory, tmp_path / 'm.pth', start=root / 'first.pth')


@pytest.mark.parametrize('classes', ['0=wall\uff0c1=red', '\uff10\uff1dwall\u3001 1=red\uff0c'])
def test_classes_accept_full_width_punctuation(tmp_path, classes):
    assert inspect_mask(tmp_path, draw_box(), classes) == ({'wall': 1400, 'red': 200}, '')


@pytest.mark.parametrize(
    ('classes', 'message'),
    [
        ('0=background,1=caf\udce9', 'not UTF-8'),
        ('0=wall\uff1b1=red', 'with commas between'),
        (
            ','.join(f'{value}=c{value}' for value in range(300)),
            '300 classes, but the limit is 254',
        ),
    ],
    ids=['encoding', 'separator', 'count'],
)
def test_inspect_rejects_invalid_classes(tmp_path, classes, message):
    with pytest.raises(InputError, match=message):
        inspect_mask(tmp_path, draw_box(), classes)


def test_scenario_rejects_string_for_overlapped(shapes_root):
    with pytest.raises(InputError, match=r"scenario\.overlapped must.*'no'"):
        apis.inspect(make_three_step_config(shapes_root, {'scenario.overlapped': 'no'}))


def compress_lossily(mask, image_format):
    file = io.BytesIO()
    Image.fromarray(mask).save(file, image_format, quality=70)
    return np.asarray(Image.open(file))


def draw_crack(color=255, thickness=2, line_type=cv2.LINE_AA):
    mask = np.zeros((64, 64, *np.shape(color)), np.uint8)
    return cv2.line(mask, (3, 7), (60, 50), color, thickness, line_type)


@pytest.mark.parametrize(
    ('mask', 'classes'),
    [
        (draw_crack(), '255=crack'),
        (draw_crack(thickness=1), '255=crack'),
        (draw_crack((255, 0, 0)), '#ff0000=crack'),
        (cv2.GaussianBlur(draw_box(255), (3, 3), 0), '255=crack'),
        (cv2.resize(draw_box(5), (90, 90)), '5=crack'),
        (compress_lossily(draw_crack(line_type=cv2.LINE_8), 'JPEG'), '255=crack'),
        (compress_lossily(draw_box(255), 'WEBP'), '255=crack'),
    ],
)
@pytest.mark.parametrize('others', [None, 'background'])
def test_inspect_reports_blended_edges(tmp_path, mask, classes, others):
    _, problems = inspect_mask(tmp_path, mask, f'0=background,{classes}', others=others)
    assert 'anti-aliasing' in problems and '--others' not in problems


def test_classes_range_thresholds_blended_edges(tmp_path):
    counts, problems = inspect_mask(tmp_path, draw_crack(), '0-127=background,128-255=crack')
    assert (counts['crack'], problems) == ((draw_crack() >= 128).sum(), '')


@pytest.mark.parametrize('seed', range(8))
def test_inspect_accepts_unnamed_regions_and_lines(tmp_path, seed):
    rng, mask = np.random.default_rng(seed), np.zeros((96, 96), np.uint8)
    for value in rng.permutation(np.arange(2, 40)).tolist():
        start, end = map(tuple, rng.integers(96, size=(2, 2)).tolist())
        cv2.line(mask, start, end, value, int(rng.choice([1, 1, 8])) if seed % 2 else 1)
    mask[:8, :8] = 1
    counts, problems = inspect_mask(tmp_path, mask, '1=box', others='background')
    assert (counts['box'], problems) == (64, '')


@pytest.mark.parametrize('mode', ['RGBA', 'P'])
@pytest.mark.parametrize('hidden_color', [(255, 0, 0), (255, 255, 255)])
def test_inspect_counts_transparent_pixels_as_background(tmp_path, mode, hidden_color):
    palette = np.uint8([[0, 0, 0, 255], [255, 0, 0, 255], [*hidden_color, 0]])
    indices = draw_box()
    indices[15:] = 2
    mask = Image.fromarray(palette[indices] if mode == 'RGBA' else indices)
    if mode == 'P':
        mask.putpalette(palette.tobytes(), 'RGBA')
    counts, problems = inspect_mask(tmp_path, mask, '#000000=background,#ff0000=red')
    assert (counts, problems) == ({'background': 1500, 'red': 100}, '')


@pytest.mark.parametrize(
    ('dtype', 'no_data'),
    [('int8', -100), ('int16', -9999), ('int32', -100), ('uint32', 2**32 - 1), ('float32', np.nan)],
)
def test_ignore_accepts_no_data_values(tmp_path, dtype, no_data):
    mask = draw_box(dtype=dtype)
    mask[:, :5] = no_data
    counts, problems = inspect_mask(
        tmp_path, mask, '0=background,1=red', '.tif', ignore=str(no_data)
    )
    assert (counts, problems) == ({'background': 1200, 'red': 200}, '')
    dataset = make_directory_spec(
        tmp_path, '0=background,1=red', ignore=str(no_data)
    ).build_dataloader_config([{'type': 'LoadAnnotations'}])['dataset']
    labels = DATASETS.build(dataset)[0]['gt_seg_map']
    np.testing.assert_array_equal(labels, np.where(np.arange(40) < 5, 255, draw_box()))


def test_inspect_and_learn_reject_constant_masks(tmp_path, small_backbone):
    _, problems = inspect_mask(tmp_path, np.full((40, 40), 255, np.uint8), '0=background,255=red')
    assert 'hold only 255' in problems
    with pytest.raises(InputError, match='hold only 255'):
        apis.learn(
            make_directory_spec(tmp_path, '0=background,255=red'),
            tmp_path / 'm.pth',
            **small_backbone,
        )


def make_config(root, options):
    dataset = {
        'type': 'BaseSegDataset', 'data_root': str(root), 'img_suffix': '.png',
        'data_prefix': {'img_path': 'images', 'seg_map_path': 'masks'},
        'metainfo': {'classes': ('background', 'red', 'green')},
    }  # fmt: skip
    dataset_options = {f'{split}_dataloader.dataset': dataset for split in ('train', 'val', 'test')}
    return make_three_step_config(
        root, {**dataset_options, 'model.decode_head.num_classes': 3, **options}, 'mib'
    )


def test_train_reports_masks_of_0_and_255(tmp_path):
    config = make_config(write_scenes(tmp_path, [1], {1: 255}), {'scenario.steps': 'joint'})
    with pytest.raises(InputError, match='hold only 0 and 255'):
        apis.train(config, tmp_path / 'run')


def test_unbiased_labels_unlearn_false_positives_of_returning_class(tmp_path):
    """Step 0 calls a blue rectangle red. Step 1 corrects that, and leaves green unannotated."""
    for name, blue_label in (('first', 1), ('second', 0)):
        root = write_scenes(tmp_path / name, [1, 2], {1: 1, 2: 2 * blue_label})
        for index in range(6):
            image, mask = (
                np.array(Image.open(root / f'{part}/{index}.png')) for part in ('images', 'masks')
            )
            image[:14, 14:34], mask[:14, 14:34] = (40, 40, 220), blue_label
            Image.fromarray(image).save(root / f'images/{index}.png')
            Image.fromarray(mask).save(root / f'masks/{index}.png')
    steps = [
        ['red', 'green'],
        {'classes': ['red'], 'train': {'data_root': str(tmp_path / 'second')}},
    ]
    options = {'scenario.steps': steps, 'train_cfg.max_iters': 60, 'later_steps.max_iters': 60}
    apis.train(make_config(tmp_path / 'first', options), tmp_path / 'run')
    for step in (0, 1):
        apis.predict(
            tmp_path / f'run/step_{step}.pth', tmp_path / 'second/images', tmp_path / str(step)
        )
    before, after, target = (load_masks(tmp_path / name) for name in ('0', '1', 'first/masks'))
    blue = np.zeros_like(target, bool)
    blue[:, :14, 14:34] = True
    assert (before[blue] == 1).mean() > 0.8 and (after[blue] == 1).mean() < 0.2
    assert all((after[(target == label) & ~blue] == label).mean() > 0.7 for label in (1, 2))
