"""A head that is defined outside the package gains classes through ``Growable``."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_resumes_exactly, load_masks, load_step_results, make_three_step_config
from mmcv.cnn import ConvModule
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import nn

from mmcsseg import apis
from mmcsseg.models import Growable, select_rows
from mmcsseg.ops import UNSEEN_LOGIT


@MODELS.register_module()
class PrototypeHead(BaseDecodeHead, Growable):
    """Each logit is the cosine between a feature vector and the class's prototype."""

    def __init__(self, **kwargs):
        super().__init__(dropout_ratio=0, init_cfg=None, **kwargs)
        del self.conv_seg
        self.project = ConvModule(
            self.in_channels, self.channels, 3, padding=1, norm_cfg={'type': 'BN'}, act_cfg=None
        )
        self.prototypes = nn.Parameter(torch.randn(self.num_classes, self.channels, 1, 1))
        self.register_buffer('offsets', torch.zeros(self.num_classes, 1, 1))

    def forward(self, inputs):
        features = F.normalize(self.project(inputs[-1]))
        return 10 * F.conv2d(features, F.normalize(self.prototypes)) + self.offsets

    def resize_classes(self, num_classes):
        kept = self.prototypes.detach()[:num_classes]
        added = torch.randn(num_classes - len(kept), *kept.shape[1:]).to(kept)
        self.prototypes = nn.Parameter(torch.cat([kept, added]))
        self.offsets = kept.new_zeros(num_classes, 1, 1)
        self.num_classes = self.out_channels = num_classes

    @staticmethod
    def reorder_state(state, indices):
        fill_values = {'decode_head.prototypes': 0, 'decode_head.offsets': UNSEEN_LOGIT}
        return {k: select_rows(state[k], indices, v) for k, v in fill_values.items() if k in state}

    def register_feature_hook(self, hook):
        return self.project.register_forward_hook(lambda _module, _inputs, output: hook(output))


@pytest.fixture
def config(shapes_root):
    head = {'type': 'PrototypeHead', 'in_channels': 32, 'channels': 16, 'num_classes': 6}
    options = {'model.decode_head': {'_delete_': True, **head}, 'scenario.order': [4, 2, 5, 1, 3]}
    return make_three_step_config(shapes_root, options)


def test_external_head_grows_in_a_shuffled_order(config, shapes_root, tmp_path):
    apis.train(config, tmp_path, options={'train_cfg.max_iters': 150, 'last_step': 1})
    first, second = load_step_results(tmp_path)
    assert (len(first['iou']), len(second['iou'])) == (4, 5)
    assert first['all'] > 30 and second['old'] > 0.6 * first['all']
    apis.predict(tmp_path / 'step_0.pth', shapes_root / 'val/images', tmp_path / 'masks')
    assert np.unique(load_masks(tmp_path / 'masks')).tolist() == [0, 2, 4, 5]


def test_external_head_resumes_exactly(config, tmp_path):
    config.default_hooks.checkpoint.interval = 2
    assert_resumes_exactly(config, tmp_path)
