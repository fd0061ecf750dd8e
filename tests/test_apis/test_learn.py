import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    compute_iou,
    load_masks,
    load_step_results,
    load_weights,
    make_directory_spec,
    make_three_step_config,
)
from PIL import Image

import mmcsseg_cli
from mmcsseg import InputError, apis
from mmcsseg.checkpoint.format import Checkpoint
from mmcsseg.continual.parts import ClosedForm
from mmcsseg.datasets.shapes import write_shapes

EQUAL_WEIGHTS = {'method.fit.balance': 0, 'optim_wrapper.type': 'OptimWrapper'}


def predict_masks(checkpoint, shapes_root, out):
    apis.predict(checkpoint, shapes_root / 'val/images', out)
    return load_masks(out)


def load_classifier(path):
    return {key: value for key, value in load_weights(path).items() if 'conv_seg' in key}


def test_learn_adds_class_from_new_images_only(closed_form_checkpoint, shapes_root, tmp_path):
    """The new masks label the discs and squares in them as background."""
    write_shapes(tmp_path / 'new', count=30, seed=5, size=48)
    values = apis.learn(
        make_directory_spec(tmp_path / 'new', '5=hexagon', others='background'),
        tmp_path / 'm.pth',
        start=closed_form_checkpoint,
    )
    assert values == {'background': 0, 'disc': 1, 'square': 2, 'hexagon': 5}
    target = load_masks(shapes_root / 'val/masks')
    before, after = (
        predict_masks(path, shapes_root, tmp_path / path.stem)
        for path in (closed_form_checkpoint, tmp_path / 'm.pth')
    )
    assert compute_iou(after, target, 5) > 0.6
    assert all(
        compute_iou(after, target, value) > max(0.6, compute_iou(before, target, value) - 0.08)
        for value in (1, 2)
    )


@pytest.mark.parametrize(
    ('first', 'others'), [('1=disc', 'background'), ('0=ground,1=disc', 'unlabelled')]
)
def test_learn_in_steps_equals_joint_fit(shapes_root, small_backbone, tmp_path, first, others):
    arguments = {**small_backbone, 'options': {**small_backbone['options'], **EQUAL_WEIGHTS}}
    apis.learn(
        make_directory_spec(shapes_root / 'train', f'{first},2=square,3=triangle', others=others),
        tmp_path / 'joint.pth',
        **arguments,
    )
    steps = tmp_path / 'steps.pth'
    apis.learn(make_directory_spec(shapes_root / 'train', first, others=others), steps, **arguments)
    for classes in ('3=triangle', '2=square', '3=triangle'):
        apis.learn(
            make_directory_spec(shapes_root / 'train', classes, others=others), steps, start=steps
        )
    torch.testing.assert_close(
        load_classifier(steps), load_classifier(tmp_path / 'joint.pth'), atol=1e-3, rtol=1e-3
    )


def test_learn_recognizes_known_images_despite_padding(shapes_root, small_backbone, tmp_path):
    def load_image_digests():
        (state,) = Checkpoint.load(model).parts.values()
        return set(state['_extra_state']['counted'])

    model = tmp_path / 'm.pth'
    apis.learn(
        make_directory_spec(shapes_root / 'train', '1=disc', others='background'),
        model,
        **small_backbone,
    )
    before = load_image_digests()
    apis.learn(
        make_directory_spec(shapes_root / 'train', '1=disc,2=square', others='background'),
        model,
        start=model,
        options={'model.data_preprocessor.test_cfg': {'size_divisor': 88}},
    )
    assert load_image_digests() == before


def test_learn_prefers_annotations_to_pseudo_labels(closed_form_checkpoint, shapes_root, tmp_path):
    """The new masks label squares as discs, although the model confidently predicts squares."""
    write_shapes(tmp_path / 'new', count=90, seed=6, size=48)
    apis.learn(
        make_directory_spec(tmp_path / 'new', '1=disc,2=disc', others='background'),
        tmp_path / 'm.pth',
        start=closed_form_checkpoint,
    )
    masks, target = (
        predict_masks(tmp_path / 'm.pth', shapes_root, tmp_path / 'out'),
        load_masks(shapes_root / 'val/masks'),
    )
    assert (masks[target == 2] == 1).mean() > 0.5
    assert len(json.loads((tmp_path / 'out/classes.json').read_text())) == 3


def test_learn_keeps_mask_value_unless_used_or_color(shapes_root, small_backbone, tmp_path):
    model, target = tmp_path / 'm.pth', load_masks(shapes_root / 'val/masks')
    for shape, classes, encode in [
        (1, '255=crack', lambda m: m * np.uint8(255)),
        (2, '255=rust', lambda m: m * np.uint8(255)),
        (3, '#ff0000=paint', lambda m: m[..., None] * np.uint8([255, 0, 0])),
        (4, '1000=dent', lambda m: m * np.uint16(1000)),
    ]:
        shutil.copytree(shapes_root / 'train', tmp_path / 'data', dirs_exist_ok=True)
        for path in tmp_path.glob('data/masks/*'):
            Image.fromarray(encode(np.asarray(Image.open(path)) == shape)).save(path)
        start = {'start': model} if shape > 1 else small_backbone
        values = apis.learn(
            make_directory_spec(tmp_path / 'data', classes, others='background'), model, **start
        )
    assert values == {'background': 0, 'crack': 255, 'rust': 1, 'paint': 2, 'dent': 1000}
    masks = predict_masks(model, shapes_root, tmp_path / 'out')
    assert [np.median(masks[target == shape]) for shape in (1, 2, 3, 4)] == [255, 1, 2, 1000]


def test_learn_rejects_changed_mask_of_known_image(closed_form_checkpoint, shapes_root, tmp_path):
    data = make_directory_spec(shapes_root / 'train', '1=disc,2=disc', others='background')
    with pytest.raises(InputError, match=r'\.jpg: it was learned with another mask for disc'):
        apis.learn(data, tmp_path / 'm.pth', start=closed_form_checkpoint)


def test_learn_accepts_keywords_and_quotes_in_class_names(
    closed_form_checkpoint, shapes_root, tmp_path
):
    data = make_directory_spec(shapes_root / 'train', "3=pass,4=men's shoe", others='background')
    assert list(apis.learn(data, tmp_path / 'm.pth', start=closed_form_checkpoint))[3:] == [
        'pass',
        "men's shoe",
    ]
    ignored, unlabeled = (
        apis.test_folder(
            tmp_path / 'm.pth',
            make_directory_spec(shapes_root / 'val', '0=background,3=pass', others=others),
            tmp_path,
        )
        for others in ('ignore', 'unlabelled')
    )
    assert unlabeled['iou'] == ignored['iou']


def test_learn_continues_from_export(rcil_run, shapes_root, tmp_path):
    """Mask values are kept, and the outputs of untrained classes do not count as known classes."""
    shutil.copytree(shapes_root / 'train', tmp_path / 'data')
    for path in tmp_path.glob('data/masks/*'):
        Image.fromarray(np.where(np.asarray(Image.open(path)) == 3, 160, Image.open(path))).save(
            path
        )
    start = rcil_run[1] / 'step_0.pth'
    for classes in ('1=disc', '160=crack', '160=crack'):
        apis.export(start, tmp_path / 'export')
        start = tmp_path / 'grown.pth'
        values = apis.learn(
            make_directory_spec(tmp_path / 'data', classes, others='background'),
            start,
            start=tmp_path / 'export/model.pth',
            config=tmp_path / 'export/config.py',
            options={} if classes == '1=disc' else {'later_steps.max_iters': 5},
        )
    assert list(values.values()) == [0, 2, 4, 5, 1, 160]
    assert (
        compute_iou(
            predict_masks(start, shapes_root, tmp_path / 'out'),
            load_masks(shapes_root / 'val/masks'),
            1,
        )
        > 0.4
    )


def test_learn_keeps_old_checkpoint_on_failure(
    closed_form_checkpoint, shapes_root, tmp_path, monkeypatch
):
    model = shutil.copy(closed_form_checkpoint, tmp_path)
    monkeypatch.setattr(ClosedForm, '_solve', lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        apis.learn(
            make_directory_spec(shapes_root / 'train', '3=triangle', others='background'),
            model,
            start=model,
        )
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [
        closed_form_checkpoint.read_bytes()
    ]


def test_learn_rejects_invalid_arguments(
    closed_form_checkpoint, mmseg_checkpoint_dir, shapes_root, small_backbone, tmp_path
):
    data, out = (
        make_directory_spec(shapes_root / 'train', '3=triangle', others='background'),
        tmp_path / 'm.pth',
    )
    for arguments, message in [
        ({'out': closed_form_checkpoint, **small_backbone}, 'knows disc, square.*add --from'),
        ({'out': mmseg_checkpoint_dir / 'model.pth', **small_backbone}, 'is not from mmcsseg'),
        ({'start': mmseg_checkpoint_dir / 'model.pth'}, 'name its config with --config'),
        ({'start': closed_form_checkpoint, 'backbone': 'resnet18'}, 'leave out --backbone'),
        ({'backbone': 'resnet1000'}, "no model 'resnet1000'"),
        (
            {**small_backbone, 'weights': mmseg_checkpoint_dir / 'model.py'},
            'does not hold the weights of test_vit',
        ),
        ({'size': 100_000}, '--size must be'),
    ]:
        with pytest.raises(InputError, match=message):
            apis.learn(data, **{'out': out, **arguments})
    apis.learn(
        make_directory_spec(shapes_root / 'train', '0=ground,1=disc', others='ignore'),
        out,
        **small_backbone,
    )
    with pytest.raises(InputError, match=r'no class called background.*--others unlabelled'):
        apis.learn(data, out, start=out)


def test_learn_supports_convolutional_backbone(shapes_root, tmp_path):
    import timm

    torch.manual_seed(0)
    torch.save(timm.create_model('test_resnet').state_dict(), tmp_path / 'weights.pth')
    data = make_directory_spec(shapes_root / 'train', '1=disc', others='background')
    apis.learn(
        data, tmp_path / 'm.pth', backbone='test_resnet', weights=tmp_path / 'weights.pth', size=192
    )
    assert apis.test_folder(tmp_path / 'm.pth', data, tmp_path)['iou']['disc'] > 30


def test_train_fits_closed_form_on_frozen_mmseg_model(mmseg_checkpoint_dir, shapes_root, tmp_path):
    options = {
        'load_from': str(mmseg_checkpoint_dir / 'model.pth'),
        'scenario.steps': '2-1',
        'method.fit.ridge': 1,
    }
    with pytest.raises(InputError, match='no closed-form sums'):
        apis.train(
            make_three_step_config(shapes_root, options, 'closed_form'), tmp_path / 'rejected'
        )
    apis.train(
        make_three_step_config(shapes_root, {**options, 'start_step': 0}, 'closed_form'),
        tmp_path / 'run',
    )
    before, after = (
        load_weights(tmp_path / 'run/step_0.pth'),
        load_weights(tmp_path / 'run/step_3.pth'),
    )
    assert all(torch.equal(before[key], after[key]) for key in before if 'conv_seg' not in key)
    assert load_step_results(tmp_path / 'run')[0]['all'] > 60


def test_learn_adds_class_to_gradient_trained_checkpoint(rcil_run, shapes_root, tmp_path):
    data = make_directory_spec(shapes_root / 'train', '1=red', others='background')
    values = apis.learn(
        data,
        tmp_path / 'm.pth',
        start=rcil_run[1] / 'step_0.pth',
        options={'later_steps.max_iters': 2},
    )
    assert values == {'background': 0, 'square': 2, 'pentagon': 4, 'hexagon': 5, 'red': 1}
    assert list(values)[-1] == 'red'


def test_deployed_model_guide_adds_class(mmseg_checkpoint_dir, shapes_root, tmp_path, monkeypatch):
    """Runs the commands of docs/deployed-model.md as they are written."""
    monkeypatch.chdir(tmp_path)
    for name in ('model.py', 'model.pth'):
        shutil.copy(mmseg_checkpoint_dir / name, name)
    shutil.copytree(shapes_root / 'train', 'new')
    shutil.copytree(shapes_root / 'val', 'held-out')
    for path in tmp_path.glob('*/masks/*'):
        Image.fromarray((np.asarray(Image.open(path)) == 4) * np.uint8(21)).save(path)
    guide = (ROOT / 'docs/deployed-model.md').read_text().replace('\\\n', ' ')
    commands = re.findall(r'^mmcsseg (.*)', guide, re.MULTILINE)
    assert [command.split()[0] for command in commands] == ['inspect', 'learn', 'test', 'export']
    for command in commands:
        assert mmcsseg_cli.main(shlex.split(command)) == 0
    assert (tmp_path / 'exported/config.py').exists()
    masks, target = (
        predict_masks('grown.pth', shapes_root, tmp_path / 'out'),
        load_masks(shapes_root / 'val/masks'),
    )
    assert (masks[target == 4] == 21).mean() > 0.4 and compute_iou(masks, target, 1) > 0.4
