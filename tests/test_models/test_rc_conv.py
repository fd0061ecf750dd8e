import numpy as np
import pytest
import torch
from mmseg.registry import MODELS
from torch import nn

from mmcsseg import InputError
from mmcsseg.models import RCConv
from mmcsseg.models.utils.conv_bn_fusion import copy_and_fold
from mmcsseg.models.utils.feature_extractor import FeatureExtractor


def randomize_norms(module):
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                nn.init.normal_(tensor)
            nn.init.uniform_(norm.running_var, 0.5, 2)
            norm.weight.data[0] = 0
    return module


@pytest.mark.parametrize('case', [0, 1])
def test_fold_and_consolidate_match_reference(reference, case):
    data = reference(f'merge.{case}')
    outputs, inputs = data['a_weight'].shape[:2]
    dilation = int(data['dilation'])
    block = (
        RCConv(inputs, outputs, 3, int(data['stride']), dilation, dilation, bias=True)
        .double()
        .eval()
    )
    for name, branch in (('a', block.a), ('b', block.b)):
        branch.conv.weight.data = data[f'{name}_weight']
        branch.conv.bias.data = data['a_bias'] if name == 'a' else torch.zeros_like(data['a_bias'])
        norm = branch.norm
        norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var = data[f'{name}_bn']
    actual = {'y_before': block(data['x']), **block.fold().state_dict()}
    block.consolidate()
    actual['y_after'] = block(data['x'])
    torch.testing.assert_close(actual, {key: data[key] for key in actual}, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize('seed', range(12))
def test_fold_is_exact_for_any_geometry(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def sample_pair(low, high):
        return tuple(rng.integers(low, high, 2).tolist())

    groups = int(rng.choice([1, 2, 4]))
    block = MODELS.build({
        'type': 'RCConv', 'in_channels': 4, 'out_channels': 8, 'kernel_size': sample_pair(1, 5),
        'stride': sample_pair(1, 3), 'padding': sample_pair(0, 3), 'dilation': sample_pair(1, 3),
        'groups': groups, 'bias': bool(seed % 2), 'padding_mode': rng.choice(['zeros', 'reflect']),
    })  # fmt: skip
    x = torch.randn(2, 4, 13, 11).double()
    for _ in range(3):
        randomize_norms(block).double().eval()
        expected = (block.a(x) + block.b(x)) / 2
        for module in (block, block.fold(), nn.Sequential(*block.fold_to_pair())):
            torch.testing.assert_close(module(x), expected)
        block.consolidate(keep_function=True)
        torch.testing.assert_close(block(x), expected)


@pytest.mark.parametrize('updates_statistics', [True, False])
def test_drop_path_selects_one_or_both_branches_per_channel(updates_statistics):
    torch.manual_seed(0)
    block, x = RCConv(2, 3000, 1).double(), torch.randn(3, 2, 2, 2).double()
    block.a.train(updates_statistics)
    block.b.train(updates_statistics)
    a, b = block.a(x), block.b(x)
    eta = ((block(x) - b) / (a - b)).transpose(0, 1).flatten(1).round(decimals=3)
    assert (eta == eta[:, :1]).all()
    values, counts = eta[:, 0].unique(return_counts=True)
    assert values.tolist() == [0, 0.5, 1] and counts.min() > 900


def test_consolidated_branch_is_frozen_and_reloads():
    block, x = RCConv(3, 4, 3), torch.randn(2, 3, 8, 8)
    initial_state = {key: value.clone() for key, value in block.state_dict().items()}
    block.consolidate()
    block.train()(x).square().sum().backward()
    assert [name for name, p in block.named_parameters() if p.grad is not None] == [
        'b.conv.weight', 'b.norm.weight', 'b.norm.bias',
    ]  # fmt: skip
    other = RCConv(3, 4, 3)
    other.load_state_dict(block.state_dict())
    torch.testing.assert_close(other.eval()(x), block.eval()(x))
    other.load_state_dict(initial_state)
    assert all(p.requires_grad for p in other.parameters())


def test_rc_conv_rejects_unsupported_norm():
    with pytest.raises(InputError, match='GroupNorm'):
        RCConv(4, 4, 3, norm_cfg={'type': 'GN', 'num_groups': 2})


class ReusedConvOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.conv(x)
        return self.norm(x) + x


def test_copy_and_fold_preserves_output():
    torch.manual_seed(0)
    chain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), RCConv(4, 4, 3))
    x = torch.randn(2, 3, 9, 9)
    for model, norm_count in ((chain, 0), (ReusedConvOutput(), 1)):
        folded = copy_and_fold(randomize_norms(model))
        assert model.training
        torch.testing.assert_close(folded(x), model.eval()(x))
        assert sum(isinstance(m, nn.BatchNorm2d) for m in folded.modules()) == norm_count


def test_feature_extractor_copies_output_before_in_place_activation():
    model = nn.Module()
    model.trunk = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(inplace=True))
    model.extract_feat, model.decode_head = model.trunk.forward, nn.Identity()
    extractor, x = FeatureExtractor(model, ['trunk.0']), torch.randn(1, 3, 5, 5)
    for _ in range(2):
        torch.testing.assert_close(extractor(x)[2]['trunk.0'], [model.trunk[0](x)])
