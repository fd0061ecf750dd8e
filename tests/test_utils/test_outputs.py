"""No command changes an input, or a file that it did not write."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, add_neck, load_masks, make_directory_spec, make_two_step_config
from mmengine.config import Config
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.continual.parts import ClosedForm
from mmcsseg.evaluation.comparison import TABLE_KINDS
from mmcsseg.utils import provenance
from mmcsseg.utils.config_writing import format_config

SHORT_SCHEDULE = {
    'train_cfg.max_iters': 1,
    'later_steps.max_iters': 1,
    'val_dataloader.dataset.indices': 5,
}
CLASSES = '0=background,1=disc,2=square,3=triangle,4=pentagon,5=hexagon'


@pytest.fixture(scope='module')
def config(shapes_root):
    return make_two_step_config(
        str(shapes_root), {**SHORT_SCHEDULE, 'test_dataloader.dataset.indices': 5}
    )


@pytest.fixture(scope='module')
def neck_run(config, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('neck_run')
    apis.train(add_neck(config), work_dir)
    return work_dir


@pytest.fixture(scope='module')
def commands(
    config, neck_run, shapes_root, mmseg_checkpoint_dir, closed_form_checkpoint, tmp_path_factory
):
    """Each command, as a function of the directory that it writes to."""
    checkpoint, image = neck_run / 'step_1.pth', shapes_root / 'val/images/0000.jpg'
    neck_config = add_neck(config)
    config_path = tmp_path_factory.mktemp('config') / 'method.py'
    apis.load_config(config, {'scenario.steps': 'joint'}).dump(config_path)
    plain_config = apis.load_config(
        mmseg_checkpoint_dir / 'model.py',
        {'train_cfg.max_iters': 1, 'test_dataloader.dataset.indices': 1},
    )
    plain_config.test_evaluator.format_only = True  # Its masks have more classes than the model.
    dataset = dict(config.val_dataloader.dataset)
    protocol = {
        'domains': {'a': {**dataset, 'indices': [0]}, 'b': {**dataset, 'indices': [1]}},
        'protocol': {'tune_on': 'a', 'targets': 'b', 'search': {}, 'rows': {'none': 'none'}},
    }
    new_class = make_directory_spec(shapes_root / 'val', '3=triangle', others='background')

    def test_plain(out):
        options = {'test_evaluator.output_dir': str(out / 'masks')}
        apis.test(
            plain_config, mmseg_checkpoint_dir / 'model.pth', out, options=options, show_dir=out
        )

    return {
        'train': lambda out: apis.train(config_path, out),
        'train_plain': lambda out: apis.train(plain_config, out),
        'test': lambda out: apis.test(neck_config, checkpoint, out, out=out, show_dir=out),
        'test_plain': test_plain,
        'test_folder': lambda out: apis.test_folder(
            checkpoint, make_directory_spec(shapes_root / 'val', CLASSES), out
        ),
        'compare': lambda out: apis.compare([config_path], out),
        'adapt': lambda out: apis.adapt(neck_config, checkpoint, out, options=protocol),
        'learn': lambda out: apis.learn(new_class, out / 'model.pth', start=closed_form_checkpoint),
        'predict': lambda out: apis.predict(checkpoint, image, out, overlays=True),
        'export': lambda out: apis.export(
            mmseg_checkpoint_dir / 'model.pth', out, config=mmseg_checkpoint_dir / 'model.py'
        ),
        'draw': lambda out: apis.draw(checkpoint, image, out / 'neck.png'),
        'report': lambda out: apis.report(neck_run, out),
    }


def read_files(directory):
    """The content of each file and the target of each symbolic link, without the log directories."""
    return {
        path: os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in sorted(directory.rglob('*'))
        if (path.is_symlink() or path.is_file())
        and not any(part[:8].isdecimal() for part in path.relative_to(directory).parts[:-1])
    }


def write_user_file(path):
    """A valid file of the type that the suffix names, which mmcsseg did not write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in ('.png', '.jpg'):
        Image.new('L', (48, 48), 1).save(path)
    elif path.suffix == '.pth':
        torch.save({'state_dict': {'weight': torch.ones(1)}, 'meta': {}}, path)
    else:
        path.write_text('[{"name": "mine"}]\n')
    return path


def assert_rejected(directory, message, function, *arguments, **keywords):
    expected = read_files(directory)
    with pytest.raises(InputError, match=message):
        function(*arguments, **keywords)
    assert read_files(directory) == expected


@pytest.mark.parametrize(
    'name',
    [
        'train', 'train_plain', 'test', 'test_plain', 'test_folder', 'compare', 'adapt', 'learn',
        'predict', 'export', 'draw', 'report',
    ],
)  # fmt: skip
def test_command_never_changes_user_files(commands, tmp_path, name):
    """Put a user's file or link at each path that the command writes, and reach it by any route."""
    rng, command = random.Random(name), commands[name]
    command(tmp_path / 'first')
    outputs = [path.relative_to(tmp_path / 'first') for path in read_files(tmp_path / 'first')]
    assert outputs
    if not name.startswith('train'):
        command(tmp_path / 'first')  # Its own outputs are replaceable.
    # One output of each kind.
    rng.shuffle(outputs)
    for index, output in enumerate({(p.parent, p.suffix): p for p in outputs}.values()):
        root = tmp_path / str(index)
        path, user_file = root / 'out' / output, write_user_file(root / 'user' / output.name)
        path.parent.mkdir(parents=True)
        rng.choice([shutil.copy, os.link, os.symlink])(user_file, path)
        (root / 'link').symlink_to(root / 'out')
        expected = read_files(root)
        try:
            command(root / rng.choice(['out', 'link', 'user/../out', 'missing/../out']))
        except InputError:
            assert read_files(root) == expected, f'{output} was rejected after writing'
        else:
            assert expected.items() <= read_files(root).items(), output
            assert output.suffix == '.py' or name == 'compare', f'{output} was not rejected'


@pytest.mark.parametrize(
    'name', ['predictions.png', 'data/val/masks/0001.png', 'data/train/images/a.jpg']
)
def test_demo_rejects_user_files(tmp_path, name):
    write_user_file(tmp_path / name)
    assert_rejected(tmp_path, f'{name}.* not from mmcsseg', apis.demo, tmp_path)


@pytest.mark.parametrize('tta', [False, True])
def test_test_never_replaces_ground_truth(rcil_run, shapes_root, tmp_path, tta):
    shutil.copytree(shapes_root / 'val', tmp_path / 'val')
    config = apis.load_config(rcil_run[0], {'data_root': str(tmp_path)})
    config.tta_pipeline = config.test_dataloader.dataset.pipeline
    arguments = (config, rcil_run[1] / 'step_2.pth', tmp_path / 'work')
    masks = tmp_path / 'val/images/../masks'
    assert_rejected(tmp_path, 'replace the input', apis.test, *arguments, out=masks, tta=tta)
    metric = {'test_evaluator': {'type': 'IoUMetric', 'output_dir': str(masks)}}
    assert_rejected(tmp_path, 'replace the input', apis.test, *arguments, options=metric, tta=tta)


def test_test_writes_same_masks_as_predict(rcil_run, shapes_root, tmp_path):
    checkpoint = rcil_run[1] / 'step_2.pth'
    apis.test(rcil_run[0], checkpoint, tmp_path, out=tmp_path / 'tested')
    apis.predict(checkpoint, shapes_root / 'val/images', tmp_path / 'predicted')
    np.testing.assert_array_equal(
        load_masks(tmp_path / 'tested'), load_masks(tmp_path / 'predicted')
    )


def test_export_keeps_inputs_and_user_files(rcil_run, tmp_path):
    checkpoint, graph = rcil_run[1] / 'step_2.pth', write_user_file(tmp_path / 'model.onnx')
    for _ in range(2):
        apis.export(checkpoint, tmp_path)
    assert 'mine' in graph.read_text()
    weights, source = tmp_path / 'model.pth', tmp_path / 'config.py'
    assert_rejected(tmp_path, 'replace the input', apis.export, weights, tmp_path, config=source)
    source.write_text(source.read_text() + 'threshold = 0.3\n')
    assert_rejected(tmp_path, 'has been edited', apis.export, checkpoint, tmp_path)


def test_predict_keeps_inputs_and_edited_masks(rcil_run, shapes_root, tmp_path):
    checkpoint, image = rcil_run[1] / 'step_2.pth', shapes_root / 'val/images/0000.jpg'
    apis.predict(checkpoint, image, tmp_path, overlays=True)
    arguments = (checkpoint, tmp_path / 'overlays', tmp_path)
    assert_rejected(tmp_path, 'replace the input', apis.predict, *arguments, overlays=True)
    with Image.open(tmp_path / '0000.png') as mask:
        signature = provenance.sign_png(mask, 'predict')
        mask.putpixel((0, 0), 9)
        mask.save(tmp_path / '0000.png', pnginfo=signature)
    assert_rejected(tmp_path, 'not from mmcsseg predict', apis.predict, checkpoint, image, tmp_path)


def test_predict_keeps_mapping_consistent_with_masks(
    rcil_run, closed_form_checkpoint, shapes_root, tmp_path
):
    images, larger = sorted((shapes_root / 'val/images').iterdir())[:2], rcil_run[1] / 'step_2.pth'
    apis.predict(closed_form_checkpoint, images, tmp_path)
    expected = read_files(tmp_path)
    assert apis.predict(larger, tmp_path / 'missing.jpg', tmp_path).failures
    assert read_files(tmp_path) == expected
    apis.predict(larger, images[0], tmp_path)  # It has every class of the earlier masks.
    assert_rejected(
        tmp_path, 'with other classes', apis.predict, closed_form_checkpoint, images[1], tmp_path
    )
    assert_rejected(
        tmp_path, 'with other classes', apis.export, rcil_run[1] / 'step_0.pth', tmp_path
    )
    apis.predict(closed_form_checkpoint, images, tmp_path)
    assert read_files(tmp_path) == expected


def test_train_keeps_its_config(config, neck_run, tmp_path):
    source = Path(shutil.copy(neck_run / 'config.py', tmp_path))
    assert_rejected(tmp_path, 'replace the input', apis.train, source, tmp_path)
    (tmp_path / 'child.py').write_text("_base_ = 'config.py'\n")
    assert_rejected(tmp_path, 'replace the input', apis.train, tmp_path / 'child.py', tmp_path)
    download = write_user_file(tmp_path / '.download.partial')
    apis.train(source, tmp_path, resume=True, options={'last_step': 0})
    assert source.read_bytes() == (neck_run / 'config.py').read_bytes() and download.exists()


def test_train_resumes_plain_config_without_replacing_it(mmseg_checkpoint_dir, tmp_path):
    source = Path(shutil.copy(mmseg_checkpoint_dir / 'model.py', tmp_path))
    apis.train(source, tmp_path, options={'train_cfg.max_iters': 1})
    assert_rejected(tmp_path, 'holds another run.*--resume', apis.train, source, tmp_path)
    apis.train(source, tmp_path, resume=True, options={'train_cfg.max_iters': 2})
    assert (tmp_path / 'iter_2.pth').exists()
    assert source.read_bytes() == (mmseg_checkpoint_dir / 'model.py').read_bytes()


def test_resume_rejects_other_load_from(config, neck_run, tmp_path):
    def resume_from(load_from):
        options = {'load_from': load_from and str(load_from)}
        return apis.train(add_neck(config), tmp_path / 'run', resume=True, options=options)

    start = shutil.copy(neck_run / 'step_0.pth', tmp_path / 'start.pth')
    expected = resume_from(start).steps
    assert resume_from(neck_run / 'step_0.pth').steps == expected  # The same weights.
    assert resume_from(tmp_path / 'run/step_1.pth').steps == expected
    shutil.copy(neck_run / 'step_1.pth', start)
    for load_from in (start, neck_run / 'step_1.pth', None):
        assert_rejected(tmp_path, 'began with .*load_from', resume_from, load_from)


def test_learn_rejects_concurrent_run(closed_form_checkpoint, shapes_root, tmp_path, monkeypatch):
    model, solve = Path(shutil.copy(closed_form_checkpoint, tmp_path)), ClosedForm._solve
    triangles, pentagons = (
        make_directory_spec(shapes_root / 'val', classes, others='background')
        for classes in ('3=triangle', '4=pentagon')
    )

    def solve_with_concurrent_run(*arguments):
        with pytest.raises(InputError, match='Another run is writing'):
            apis.learn(pentagons, model, start=model)
        return solve(*arguments)

    monkeypatch.setattr(ClosedForm, '_solve', solve_with_concurrent_run)
    assert 'triangle' in apis.learn(triangles, model, start=model)
    assert list(tmp_path.iterdir()) == [model]


def test_learn_never_discards_examples(
    closed_form_checkpoint, shapes_root, small_backbone, tmp_path
):
    model = Path(shutil.copy(closed_form_checkpoint, tmp_path))
    first, second = (
        make_directory_spec(shapes_root / split, '1=disc,2=square', others='background')
        for split in ('train', 'val')
    )
    assert_rejected(tmp_path, 'examples in its step 0', apis.learn, second, model, **small_backbone)
    apis.learn(second, model, start=closed_form_checkpoint)  # It replaces a copy of its own start.
    assert_rejected(tmp_path, 'examples in its step 1', apis.learn, first, model, **small_backbone)


def test_learn_detects_other_images_at_the_same_path(shapes_root, small_backbone, tmp_path):
    shutil.copytree(shapes_root / 'val', tmp_path / 'data')
    data, model = (
        make_directory_spec(tmp_path / 'data', '1=disc', others='background'),
        tmp_path / 'm.pth',
    )
    for _ in range(2):
        apis.learn(data, model, **small_backbone)
    shutil.copytree(shapes_root / 'train', tmp_path / 'data', dirs_exist_ok=True)
    assert_rejected(tmp_path, 'examples in its step 0', apis.learn, data, model, **small_backbone)


def test_provenance_recognizes_release_outputs(rcil_run, shapes_root, tmp_path):
    shutil.unpack_archive(ROOT / 'tests/data/outputs_0.3.0.tar.xz', tmp_path, filter='data')
    expected, checkpoint = read_files(tmp_path), rcil_run[1] / 'step_2.pth'
    apis.predict(
        checkpoint, shapes_root / 'val/images/0000.jpg', tmp_path / 'predict', overlays=True
    )
    apis.export(checkpoint, tmp_path / 'export')
    apis.report(rcil_run[1], tmp_path / 'report.html')
    actual = read_files(tmp_path)
    assert expected.keys() - actual.keys() == {tmp_path / 'export/model.onnx'}
    assert provenance.PLOT.recognizes(tmp_path / 'adapt/adaptation.png')
    for suffix, kind in TABLE_KINDS.items():
        assert kind.recognizes(tmp_path / f'compare/comparison{suffix}')


def test_format_config_round_trips_any_text(tmp_path):
    rng = random.Random(0)
    fragments = [
        '{{$HOME:x}}', '{{fileDirname}}', '{{_base_.x}}', '{', '}', "'", '"', '\\', '\n', '\r', ' ',
        'class', 'None', 'ﬁ', '路', '\udc80', '#', 'x' * 40,
    ]  # fmt: skip
    texts = fragments + [''.join(rng.choices(fragments, k=rng.randint(2, 4))) for _ in range(100)]
    expected = {
        'texts': texts,
        'mappings': [{text: (text,), 'b': (), 'a': {1: [-float('inf'), None]}} for text in texts],
    }
    (tmp_path / 'config.py').write_bytes(format_config(expected, 'train'))
    assert repr(Config.fromfile(tmp_path / 'config.py').to_dict()) == repr(expected)


def test_train_keeps_class_names_in_config(config, tmp_path):
    names = ('background', '{{$HOME:x}}', "it's", '{{fileDirname}}', 'class', '{{_base_.x}}')
    options = {f'{s}_dataloader.dataset.metainfo': {'classes': names} for s in ('train', 'val')}
    options['train_dataloader.dataset.type'] = options['val_dataloader.dataset.type'] = (
        'BaseSegDataset'
    )
    apis.train(config, tmp_path, options={**options, 'last_step': 0})
    apis.train(tmp_path / 'config.py', tmp_path, resume=True, options={'last_step': 1})
    results = json.loads((tmp_path / 'results.json').read_text())
    assert tuple(results['steps'][-1]['iou']) == names
