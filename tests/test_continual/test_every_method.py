"""Guarantees of every built-in method. A new file in configs/_base_/methods is included automatically."""

import pytest
from helpers import (
    VARIANTS,
    InjectedError,
    assert_same_weights,
    compute_iou,
    load_masks,
    load_step_results,
    make_failing_callback,
    make_two_step_config,
    train_with_callback,
)

from mmcsseg import apis

pytestmark = pytest.mark.parametrize('method', VARIANTS)


def test_method_resumes_tests_and_predicts(shapes_root, tmp_path, method):
    options = {'default_hooks.checkpoint.interval': 2, 'train_cfg.max_iters': 2}
    config = make_two_step_config(shapes_root, options, method)
    run, resumed = tmp_path / 'run', tmp_path / 'resumed'
    apis.train(config, run)
    assert [len(entry['iou']) for entry in load_step_results(run)] == [5, 6]

    if method == 'closed_form':
        apis.train(config, resumed, options={'last_step': 0})
    else:
        with pytest.raises(InjectedError):
            train_with_callback(make_failing_callback(1, 3), config, resumed)
    apis.train(config, resumed, resume=True)
    assert_same_weights(resumed / 'step_1.pth', run / 'step_1.pth')

    tested = apis.test(config, run / 'step_1.pth', tmp_path / 'test', out=tmp_path / 'tested')
    assert tested['iou'] == pytest.approx(load_step_results(run)[1]['iou'], abs=0.05)
    apis.predict(run / 'step_1.pth', shapes_root / 'val/images', tmp_path / 'masks')
    assert (load_masks(tmp_path / 'masks') == load_masks(tmp_path / 'tested')).mean() > 0.999


def test_method_trains_without_background_in_bfloat16(shapes_root, tmp_path, method):
    options = {
        'scenario.background': None,
        'optim_wrapper.dtype': 'bfloat16',
        'train_cfg.max_iters': 2,
        'later_steps.max_iters': 2,
        'scoring.samples': 0,
    }
    if method == 'star':
        options['method.loss.first_step'] = 0
    config = make_two_step_config(shapes_root, options, method)
    apis.train(config, tmp_path, amp=True)
    assert [len(entry['iou']) for entry in load_step_results(tmp_path)] == [4, 5, 6]

    # The metrics are those of the saved model's predictions, in which class 0 is an ordinary class.
    apis.predict(tmp_path / 'step_2.pth', shapes_root / 'val/images', tmp_path / 'masks')
    masks, targets = load_masks(tmp_path / 'masks'), load_masks(shapes_root / 'val/masks')
    expected = [100 * compute_iou(masks, targets, value) for value in range(6)]
    assert list(load_step_results(tmp_path)[-1]['iou'].values()) == pytest.approx(expected, abs=0.1)
