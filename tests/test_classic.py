"""A short train, resume and predict. `make test-classic` runs it on mmseg 1.2.2 and torch 2.1 too."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from mmcsseg import apis
from mmcsseg.datasets.shapes import write_shapes


@pytest.mark.parametrize('method', ['rcil', 'plop', 'star', 'score_fusion'])
def test_train_resume_and_predict(tmp_path, method):
    for split, count in (('train', 20), ('val', 5)):
        write_shapes(tmp_path / split, count=count, seed=count, size=48)
    config = apis.load_config('mmcsseg::demo/rcil.py', {
        'data_root': tmp_path, 'scenario.steps': '4-1', 'train_cfg.max_iters': 2, 'later_steps.max_iters': 2,
    })  # fmt: skip
    config.method = apis.load_config(f'mmcsseg::_base_/methods/{method}.py').method
    if method == 'score_fusion':
        config.model.type = 'FusedEncoderDecoder'
        config.method.fit = {'type': 'FusionFit', 'iterations': 2}
    apis.train(config, tmp_path / 'whole')
    apis.train(config, tmp_path / 'halves', options={'last_step': 0})
    apis.train(config, tmp_path / 'halves', resume=True)
    uninterrupted, resumed = (
        torch.load(tmp_path / run / 'step_1.pth') for run in ('whole', 'halves')
    )
    torch.testing.assert_close(uninterrupted['state_dict'], resumed['state_dict'], rtol=0, atol=0)

    for adapt in (None, {'iterations': 1}):
        result = apis.predict(
            tmp_path / 'whole/step_1.pth', tmp_path / 'val/images', tmp_path / 'out', adapt=adapt
        )
        assert [np.asarray(Image.open(mask)).shape for mask in result.masks.values()] == [
            (48, 48)
        ] * 5


def test_environment_has_one_mmseg():
    packages = subprocess.check_output([sys.executable, '-m', 'pip', 'list'], text=True)
    assert packages.count('mmsegmentation') == 1
