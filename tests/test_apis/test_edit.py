import json

import numpy as np
import pytest
from helpers import (
    add_neck,
    load_masks,
    make_directory_spec,
    make_three_step_config,
)

import mmcsseg_cli
from mmcsseg import InputError, apis


def predict_masks(checkpoint, root, config=None):
    images = sorted(root.glob('val/images/*'))
    return np.stack(apis.load_predictor(checkpoint, config).predict_batch(images))


def test_edit_renames_and_removes_classes(rcil_run, shapes_root, tmp_path, capsys):
    original, edited = rcil_run[1] / 'step_1.pth', tmp_path / 'edited.pth'
    command = ['edit', original, '--rename', 'disc=square', '--remove', 'square', '--out', edited]
    assert mmcsseg_cli.main(list(map(str, command))) == 0
    assert 'predicts 0=background,1=square,4=' in capsys.readouterr().out
    masks = predict_masks(original, shapes_root)
    apis.predict(edited, shapes_root / 'val/images', tmp_path / 'masks', overlays=True)
    assert (masks == 2).any()
    np.testing.assert_array_equal(load_masks(tmp_path / 'masks'), np.where(masks == 2, 0, masks))

    config_path, weights_path, mapping_path = apis.export(edited, tmp_path / 'export').files
    entry = json.loads(mapping_path.read_text())[2]
    assert (entry['name'], entry['value'], entry['output']) == ('background', 0, 2)
    exported_masks = predict_masks(weights_path, shapes_root, config_path)
    np.testing.assert_array_equal(exported_masks, load_masks(tmp_path / 'masks'))

    dataset = make_directory_spec(shapes_root / 'val', '1=square', others='background')
    metrics = apis.test_folder(edited, dataset, tmp_path / 'test')
    targets = load_masks(shapes_root / 'val/masks')
    recall = (exported_masks == 0)[(targets != 1) & (targets != 255)].mean()
    assert metrics['recall']['background'] == pytest.approx(100 * recall)
    assert 'removed' not in json.dumps(metrics)


def test_learn_replaces_removed_class_on_same_images(closed_form_checkpoint, shapes_root, tmp_path):
    """The name returns with other masks, and its former pixels get a new class."""
    path = tmp_path / 'model.pth'
    apis.edit(closed_form_checkpoint, path, rename={'disc': 'gram'}, remove='square')
    dataset = make_directory_spec(shapes_root / 'train', '2=box,3=square', others='background')
    assert apis.learn(dataset, path, start=path, options={'method.fit.ridge': 1}) == {
        'background': 0, 'gram': 1, 'box': 2, 'square': 3,
    }  # fmt: skip
    before, after = (predict_masks(p, shapes_root) for p in (closed_form_checkpoint, path))
    assert all((after[before == value] == value).mean() > 0.7 for value in (1, 2))


def test_edit_accepts_mmseg_checkpoint_without_background(
    mmseg_checkpoint_dir, shapes_root, tmp_path
):
    original, config = mmseg_checkpoint_dir / 'model.pth', mmseg_checkpoint_dir / 'model.py'
    apis.edit(original, tmp_path / 'renamed.pth', rename={'background': 'floor'}, config=config)
    config_path, weights_path, _ = apis.export(tmp_path / 'renamed.pth', tmp_path).files
    values = apis.load_predictor(weights_path, config_path).classes
    disc_value = next(value for value, name in values.items() if name == 'disc')
    apis.edit(weights_path, tmp_path / 'edited.pth', remove=['disc'], config=config_path)
    masks = predict_masks(original, shapes_root, config)
    expected = np.where(masks == disc_value, 255, masks)
    np.testing.assert_array_equal(predict_masks(tmp_path / 'edited.pth', shapes_root), expected)
    assert apis.load_predictor(tmp_path / 'edited.pth').classes[255] == 'unlabelled'


def test_learn_extends_edited_neck_model(shapes_root, tmp_path):
    options = {'last_step': 0, 'val_dataloader': None, 'val_cfg': None, 'val_evaluator': None}
    apis.train(add_neck(make_three_step_config(shapes_root, options, 'mib')), tmp_path)
    path = tmp_path / 'edited.pth'
    apis.edit(tmp_path / 'step_0.pth', path, rename={'disc': 'circle'}, remove='square')
    dataset = make_directory_spec(shapes_root / 'val', '5=hexagon', others='background')
    values = apis.learn(dataset, path, start=path, options={'later_steps.max_iters': 2})
    assert (values['circle'], values['hexagon']) == (1, 5) and 2 not in values.values()
    assert apis.load_predictor(path).classes == {value: name for name, value in values.items()}


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ({}, 'nothing to edit'),
        ({'remove': 'ring'}, "no class 'ring', only background, disc, square"),
        ({'remove': 'background'}, 'cannot be removed'),
        ({'remove': ['disc', 'square']}, 'every class'),
        ({'remove': 'disc', 'rename': {'disc': 'ring'}}, 'in both'),
        ({'rename': {'disc': 'square'}}, 'two classes'),
        ({'rename': {'disc': 'Square'}}, 'only in case'),
        ({'rename': {'disc': 'bg'}}, 'use --remove disc'),
        ({'rename': {'disc': ' '}}, 'empty or reserved'),
    ],
)
def test_edit_rejects_invalid_request(closed_form_checkpoint, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        apis.edit(closed_form_checkpoint, tmp_path / 'edited.pth', **arguments)
    assert not list(tmp_path.iterdir())


def test_edit_replaces_no_checkpoint(closed_form_checkpoint, rcil_run):
    with pytest.raises(InputError, match='would replace the input'):
        apis.edit(closed_form_checkpoint, closed_form_checkpoint, remove='disc')
    with pytest.raises(InputError, match='exists'):
        apis.edit(rcil_run[1] / 'step_1.pth', closed_form_checkpoint, remove='disc')
