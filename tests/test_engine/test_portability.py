"""Models and settings that the fast path must not break."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    add_neck,
    assert_same_weights,
    compute_value_and_gradient,
    load_masks,
    make_three_step_config,
    make_two_step_config,
    train_with_callback,
    use_token_head,
)
from torch.utils._python_dispatch import TorchDispatchMode

from mmcsseg import apis, ops
from mmcsseg.models import StructTokenHead
from mmcsseg.models.layers.struct_token import ChannelsLastLayerNorm


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(('width', 'is_channels_last'), [(4, False), (8, True)])
def test_memory_format_avoids_narrow_strided_convolutions(
    shapes_root, tmp_path, width, is_channels_last
):
    config = make_three_step_config(shapes_root, {
        'model.backbone': {'stem_channels': width, 'base_channels': width, 'strides': (1, 2)},
        'model.decode_head.in_channels': 2 * width,
        'scenario.steps': '4-1',
    })  # fmt: skip
    formats = set()
    train_with_callback(
        lambda runner, _: formats.add(runner.learner.memory_format), config, tmp_path, device='cpu'
    )
    assert formats == {torch.channels_last if is_channels_last else torch.contiguous_format}


def test_head_that_calls_view_trains_and_predicts(shapes_root, tmp_path):
    config = make_two_step_config(shapes_root, {'randomness.deterministic': False}, 'mib')
    config.model.decode_head = {
        'type': 'DMHead', 'in_channels': 32, 'channels': 8, 'num_classes': 6, 'filter_sizes': (1, 3),
    }  # fmt: skip
    apis.train(config, tmp_path / 'run')
    apis.predict(tmp_path / 'run/step_1.pth', shapes_root / 'val/images', tmp_path / 'masks')
    assert load_masks(tmp_path / 'masks').shape == (10, 48, 48)


def test_auto_scale_lr_scales_every_step(shapes_root, tmp_path):
    config = make_two_step_config(shapes_root, {'later_steps.classifier_lr': None})
    scaling = {'auto_scale_lr': {'enable': True, 'base_batch_size': 8}}
    halved = {'optim_wrapper.optimizer.lr': config.optim_wrapper.optimizer.lr / 2}
    apis.train(config, tmp_path / 'scaled', options=scaling)
    apis.train(config, tmp_path / 'halved', options=halved)
    assert_same_weights(tmp_path / 'scaled/step_1.pth', tmp_path / 'halved/step_1.pth')


@pytest.mark.parametrize('add_part', [add_neck, use_token_head])
def test_deterministic_run_uses_no_operator_that_cuda_rejects(shapes_root, tmp_path, add_part):
    config = add_part(
        make_two_step_config(
            shapes_root, {'train_cfg.max_iters': 1, 'later_steps.max_iters': 1}, 'mib'
        )
    )
    options = {'randomness.deterministic': True}
    if add_part is use_token_head:
        options['model.decode_head.token_size'] = (5, 6)
    with OperatorRecorder() as recorder:
        apis.train(config, tmp_path, options=options)
    assert 'convolution_backward' in recorder.names
    assert not recorder.names & {'grid_sampler_2d_backward', 'upsample_bicubic2d_backward'}


@pytest.mark.parametrize('seed', range(5))
def test_deterministic_flow_warp_equals_grid_sample(seed):
    torch.manual_seed(seed)
    size = np.random.default_rng(seed).integers(1, 9, 2)
    inputs, weights = 4 * torch.randn(2, 5, *size).double(), torch.randn(2, 3, *size).double()

    def compute_loss(x):
        return (ops.flow_warp(x[:, :3], x[:, 3:]) * weights).sum()

    expected = compute_value_and_gradient(compute_loss, inputs)
    torch.use_deterministic_algorithms(True)
    torch.testing.assert_close(compute_value_and_gradient(compute_loss, inputs), expected)


@pytest.mark.parametrize('token_size', [(4, 6), (5, 4)])
def test_tokens_are_resized_alike_with_and_without_gradients(token_size):
    head = StructTokenHead(4, 4, num_classes=3, token_size=token_size, num_blocks=1).double().eval()
    inputs = [torch.randn(1, 4, 7, 3).double()]
    with torch.no_grad():
        expected = head(inputs)
    torch.testing.assert_close(head(inputs), expected)


def test_layer_norm_has_accurate_parameter_gradients_in_bfloat16():
    torch.manual_seed(0)
    norm, x = ChannelsLastLayerNorm(32), torch.randn(16384, 32).bfloat16()
    upstream = (x + 1).detach()
    expected = torch.autograd.grad(
        F.layer_norm(x.float(), (32,), norm.weight, norm.bias),
        list(norm.parameters()),
        upstream.float(),
    )
    with torch.autocast('cpu', torch.bfloat16):
        actual = torch.autograd.grad(norm(x), list(norm.parameters()), upstream)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
