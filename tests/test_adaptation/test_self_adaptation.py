"""SaN and self-adaptation, on one image at a time."""

import copy
import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import add_neck, load_images, load_masks, load_step_results, make_three_step_config
from mmcv.cnn import ConvModule
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import METRICS, MODELS
from torch import nn

from benchmarks import reference_adaptation
from mmcsseg import InputError, apis, ops
from mmcsseg.adaptation import SelfAdaptation, adapter
from mmcsseg.inference.loaded_model import LoadedModel
from mmcsseg.models import RCConv, SaN, use_san
from mmcsseg_cli import main

PREPROCESSOR = {
    'type': 'SegDataPreProcessor',
    'mean': [255 * v for v in (0.485, 0.456, 0.406)],
    'std': [255 * v for v in (0.229, 0.224, 0.225)],
    'bgr_to_rgb': True,
}
EXACT = {'rtol': 1e-9, 'atol': 1e-9}


@MODELS.register_module()
class FiveBlocks(nn.Sequential):
    def __init__(self, widths):
        super().__init__(*(
            ConvModule(a, b, 3, 1 + (j in (0, 2)), 1, norm_cfg={'type': 'BN'})
            for j, (a, b) in enumerate(zip([3, *widths], widths, strict=False))
        ))  # fmt: skip

    def forward(self, x):
        return [super().forward(x)]


def build_model(model):
    init_default_scope('mmseg')
    torch.manual_seed(0)
    config = ConfigDict({'type': 'EncoderDecoder', 'data_preprocessor': PREPROCESSOR, **model})
    return revert_sync_batchnorm(MODELS.build(config)).eval()


def make_linear_head(channels, classes=4, **more):
    return {
        'type': 'FCNHead', 'in_channels': channels, 'channels': channels, 'num_convs': 0,
        'concat_input': False, 'num_classes': classes, **more,
    }  # fmt: skip


def make_image(seed, height=40, width=56):
    coarse = torch.rand(1, 3, 5, 7, generator=torch.Generator().manual_seed(seed))
    return (F.interpolate(coarse, (height, width), mode='bilinear')[0] * 255).byte()


@pytest.fixture(scope='module')
def model(rcil_run):
    return LoadedModel.open(rcil_run[1] / 'step_2.pth').model


@pytest.mark.parametrize('case', [0, 1, 2])
def test_san_matches_authors(reference, case):
    data = reference(f'san{case}')
    for alpha, y, gradient in zip(data['alphas'], data['y'], data['grad_x'], strict=True):
        layer = MODELS.build({'type': 'SaN', 'num_features': y.shape[1], 'alpha': float(alpha)})
        layer.double().eval().load_state_dict(data, strict=False)
        x = data['x'].clone().requires_grad_()
        torch.testing.assert_close(layer(x), y, **EXACT)
        actual = torch.autograd.grad(layer(x), x, data['grad_y'])[0]
        torch.testing.assert_close(actual, gradient, **EXACT)


def test_san_is_per_image_and_trains_as_batch_norm():
    san, plain, x = SaN(3, alpha=0.4), nn.BatchNorm2d(3), torch.randn(3, 3, 5, 4) + 2
    assert torch.equal(san(x), plain(x))
    torch.testing.assert_close(san.state_dict(), plain.state_dict())
    assert torch.equal(san.eval()(x)[1:2], san(x[1:2]))


def test_san_by_config_equals_use_san():
    def build_resnet(**norm):
        return MODELS.build({'type': 'ResNet', 'depth': 18, 'base_channels': 4, 'norm_cfg': norm})

    init_default_scope('mmseg')
    synced, by_config = build_resnet(type='SyncBN'), build_resnet(type='SaN', alpha=0.3)
    by_config.load_state_dict(synced.state_dict())
    use_san(synced, 0.3)
    torch.testing.assert_close(synced.state_dict(), by_config.state_dict(), rtol=0, atol=0)
    synced.eval(), by_config.eval()
    x = torch.randn(1, 3, 32, 32)
    assert torch.equal(synced(x)[-1], by_config(x)[-1])


@pytest.mark.parametrize('case', [0, 1])
def test_view_fusion_and_labels_match_authors(reference, case):
    data = reference(f'pl{case}')
    views = [(data[f'prob{j}'], bool(flipped)) for j, flipped in enumerate(data['flipped'])]
    fused = ops.fuse_views(views, data['fused'].shape[1:])
    torch.testing.assert_close(fused[0], data['fused'], **EXACT)
    for psi, labels in zip(data['psis'], data['labels'], strict=True):
        assert torch.equal(ops.confident_labels(fused, float(psi))[0], labels.long())


@pytest.mark.parametrize('case', [0, 1])
def test_calibration_matches_reference(reference, case, tmp_path):
    data = reference(f'ece{case}')
    metric = METRICS.build({'type': 'Calibration', 'plot': tmp_path / 'plot.png'})
    for logits, labels in zip(data['logits'], data['labels'], strict=True):
        metric.process(None, [{'seg_logits': {'data': logits}, 'gt_sem_seg': {'data': labels}}])
    actual = metric.evaluate(len(data['logits']))
    assert actual['calibration/classECE'] / 100 == pytest.approx(float(data['ece']), abs=1e-6)

    confidence, predicted = (x[data['labels'] != 255] for x in data['logits'].softmax(1).max(1))
    gap = confidence - (predicted == data['labels'][data['labels'] != 255]).double()
    bins = [(confidence > j / 10) & (confidence <= (j + 1) / 10) for j in range(10)]
    pooled = sum(abs(gap[members].sum()) for members in bins) / len(gap)
    assert actual['calibration/pooledECE'] / 100 == pytest.approx(float(pooled))
    assert (tmp_path / 'plot.png').read_bytes().startswith(b'\x89PNG')


@pytest.mark.parametrize('mode', ['released', 'blend'])
def test_adaptation_matches_authors(reference, mode, monkeypatch):
    data = reference('e2e')
    widths = [len(data[f'conv{j}']) for j in range(5)]
    head = make_linear_head(widths[-1], len(data['head_bias']), align_corners=True)
    segmentor = build_model(
        {'backbone': {'type': 'FiveBlocks', 'widths': widths}, 'decode_head': head}
    ).double()
    for j, block in enumerate(segmentor.backbone):
        block.conv.weight.data = data[f'conv{j}']
        block.bn.load_state_dict({k[4:]: v for k, v in data.items() if f'bn{j}_' in k}, False)
    segmentor.decode_head.conv_seg.load_state_dict(
        {k: data[f'head_{k}'] for k in ('weight', 'bias')}
    )
    settings = {
        'mode': mode, 'frozen': 'backbone.[012]', 'threshold': float(data['psi']),
        'alpha': float(data['alpha']), 'lr': float(data['lr']), 'iterations': int(data['iters']),
        'scales': data['scales'].tolist(), 'variants': ('plain', 'mirror+grey'),
    }  # fmt: skip
    full, image = SelfAdaptation(segmentor, settings), data['input']
    expected_views = [(data[f'view{j}'], j % 2 == 1) for j in range(6)]
    actual_views = adapter.generate_views(image, full.settings, segmentor.data_preprocessor)
    for (actual, is_mirrored), expected in zip(actual_views, expected_views, strict=True):
        assert is_mirrored == expected[1]
        assert (actual - expected[0]).abs().max() < 1.5 / 57  # Theirs are rounded to 8 bits.
    monkeypatch.setattr(adapter, 'generate_views', lambda *_: expected_views)

    def upsample(logits):
        return F.interpolate(logits, image.shape[2:], mode='bilinear', align_corners=True)

    san_logits = SelfAdaptation(segmentor, {**settings, 'level': 'san'}).adapt(image)
    torch.testing.assert_close(upsample(san_logits), data['logits_san_only'], **EXACT)
    fused = SelfAdaptation(segmentor, {**settings, 'level': 'views'}).adapt(image).softmax(1)
    torch.testing.assert_close(fused[0], data['fused'], **EXACT)
    torch.testing.assert_close(upsample(full.adapt(image)), data[f'logits_{mode}'], **EXACT)
    assert full.losses == pytest.approx(data[f'losses_{mode}'].tolist(), abs=1e-9)


def test_resnet_adaptation_matches_reference(tmp_path):
    resnet_config = {'type': 'ResNet', 'depth': 18, 'base_channels': 4, 'stem_channels': 4}
    net = build_model(
        {
            'backbone': {**resnet_config, 'strides': (1, 2, 1, 1)},
            'decode_head': make_linear_head(32),
        }
    )
    image = torch.randn(1, 3, 48, 64).double()
    expected = reference_adaptation.Procedure(net.double(), tmp_path / 'model.pth')(image)
    actual = SelfAdaptation(net, 'published').adapt(image)
    torch.testing.assert_close(F.interpolate(actual, (48, 64), mode='bilinear'), expected)


@pytest.mark.parametrize('mode', ['released', 'blend'])
def test_adaptation_restores_state_after_image_or_exception(model, mode, monkeypatch):
    before = copy.deepcopy(model.state_dict())
    predictor = SelfAdaptation(model, {'mode': mode, 'iterations': 3})
    initial_state = copy.deepcopy(predictor.model.state_dict())
    image = predictor._normalize_image(make_image(0))
    first = predictor.adapt(image)
    assert not torch.equal(first, SelfAdaptation(model, 'san').adapt(image))
    predictor(make_image(1))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(adapter.OutputCache, 'replay_outputs', lambda *_: 1 / 0)
        predictor(make_image(2))
    assert torch.equal(predictor.adapt(image), first)
    torch.testing.assert_close(predictor.model.state_dict(), initial_state, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize('level', ['san', 'views', 'published', 'fast'])
def test_adaptation_is_finite_on_degenerate_images(model, level):
    predictor = SelfAdaptation(model, {'level': level, 'max_size': (32, 64), 'iterations': 2})
    for image in (
        make_image(0, 1, 1),
        make_image(0, 3, 70),
        make_image(0, 90, 50),
        make_image(0) * 0,
    ):
        assert predictor._compute_logits(image)[0].isfinite().all()
        assert predictor(image).shape == image.shape[1:]


def test_adaptation_falls_back_to_san(model, shapes_root, monkeypatch):
    image, lines = load_images(shapes_root / 'val')[0], []
    monkeypatch.setattr(adapter, 'print_log', lambda line, *_: lines.append(line))
    expected = SelfAdaptation(model, 'san')(image)
    assert torch.equal(SelfAdaptation(model, {'threshold': 1})(image), expected)
    for lr in (30, 1e30):
        diverging = SelfAdaptation(model, {'lr': lr, 'mode': 'blend', 'scales': 1})
        assert torch.equal(diverging(image, name='dusk.png'), expected) and diverging.diverged == 1
    assert len(lines) == 2 and 'diverged on dusk.png' in lines[0]


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        ({'alpha': 1.5}, 'alpha must be .* 1, not 1.5'),
        ({'alpha': float('nan')}, 'alpha must be .*, not nan'),
        ({'level': 'san', 'frozen': ['backbone.layer9']}, "'backbone.layer9', which matches no"),
        ({'adapted': 'backbone', 'frozen': 'backbone'}, 'leave no weight'),
        ('everything', "level must be .* or 'fast', not 'everything'"),
        ({'frozen': 1}, 'adaptation.frozen must be a valid string'),
        ({'amp': 'no'}, 'adaptation.amp must be'),
        ({'scales': []}, 'adaptation.scales must'),
        ({'max_size': 512}, 'adaptation.max_size must'),
        ({'psi': 0.5}, "has 'psi'"),
        ({'iterations': 2.5}, 'iterations must be'),
    ],
)
def test_adaptation_rejects_invalid_option(model, settings, message):
    with pytest.raises(InputError, match=message):
        SelfAdaptation(model, settings)


def test_adaptation_supports_model_without_batch_norm():
    norm = {'type': 'GN', 'num_groups': 2}
    net = build_model({
        'backbone': {'type': 'ResNet', 'depth': 18, 'base_channels': 4, 'norm_cfg': norm},
        'decode_head': make_linear_head(32),
        'auxiliary_head': make_linear_head(32, num_convs=1, norm_cfg={'type': 'BN'}),
    })  # fmt: skip
    with pytest.raises(InputError, match='no BatchNorm'):
        SelfAdaptation(net, 'san')
    predictor = SelfAdaptation(net, {'iterations': 2})
    predictor(make_image(0))
    assert len(predictor.losses) == 2


@pytest.mark.parametrize(
    ('base_config', 'frozen', 'updated'),
    [
        ('ocrnet/ocrnet_hr18s_4xb2-40k_cityscapes-512x1024.py', 'stage3', 'stage4'),
        ('unet/unet-s5-d16_fcn_4xb4-40k_drive-64x64.py', 'encoder', None),
    ],
)
def test_adaptation_supports_other_backbones(base_config, frozen, updated):
    config = apis.load_config(f'mmseg::{base_config}').model
    net = build_model({**config, 'pretrained': None})
    predictor = SelfAdaptation(net, {'iterations': 2, 'scales': 0.7})
    assert predictor(make_image(0, 45, 51)).shape == (45, 51) and len(predictor.losses) == 2
    trained = {n.split('.')[1] for n, p in predictor.model.named_parameters() if p.requires_grad}
    assert frozen not in trained and (updated is None or updated in trained)


@pytest.mark.parametrize('mode', ['released', 'blend'])
def test_adaptation_updates_neck_with_activation_checkpointing(mode):
    config = add_neck(make_three_step_config('unused', {'model.backbone.with_cp': True}))
    predictor = SelfAdaptation(
        build_model(config.model), {'mode': mode, 'frozen': 'backbone.layer1', 'lr': 0.01}
    )
    assert predictor(make_image(0)).shape == (40, 56)
    assert predictor.losses[-1] < predictor.losses[0]
    assert any(isinstance(module, SaN) for module in predictor.model.neck.modules())


def test_use_san_replaces_timm_fused_norms():
    net, x = timm.create_model('test_efficientnet').eval(), torch.randn(1, 3, 32, 32)
    expected = net(x)
    torch.testing.assert_close(use_san(net, alpha=0)(x), expected)
    assert not torch.allclose(use_san(net, alpha=0.5)(x), expected)


def test_use_san_skips_rc_blocks():
    net = nn.Sequential(RCConv(3, 4, 3), nn.BatchNorm2d(4))
    assert [type(m) for m in use_san(net).modules()].count(SaN) == 1


def test_folded_norms_hold_input_statistics(shapes_root, tmp_path):
    """Independently initialized branches merge into filters with statistics that neither has."""
    config = make_three_step_config(shapes_root, {
        'scenario.steps': 'joint',
        'train_cfg.max_iters': 40,
        'method.rc_blocks': {'first_step': 0, 'modules': ['decode_head.bottleneck']},
    })  # fmt: skip
    apis.train(config, tmp_path)
    apis.export(tmp_path / 'step_0.pth', tmp_path / 'out')
    saved = LoadedModel.open(tmp_path / 'out/model.pth', tmp_path / 'out/config.py')
    norm, inputs = saved.model.decode_head.bottleneck.bn, []
    norm.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    batch = {'inputs': list(load_images(shapes_root / 'train')[..., 8:40, 8:40])}
    with torch.no_grad():
        saved.model(saved.model.data_preprocessor(batch)['inputs'])
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    assert ((norm.running_mean - mean) / variance.sqrt()).abs().mean() < 0.15
    assert (norm.running_var / variance).log().abs().mean() < 0.3


def test_test_and_predict_adapt_identically(rcil_run, mmseg_checkpoint_dir, shapes_root, tmp_path):
    config, work_dir = rcil_run
    settings = {'level': 'full', 'iterations': 2}
    apis.test(
        config, work_dir / 'step_2.pth', tmp_path, out=tmp_path / 'tested', options={
            'adaptation': settings, 'test_evaluator': [{'type': 'Calibration'}],
        },
    )  # fmt: skip
    assert (
        load_step_results(tmp_path, 'test_step_2.json')[0]['other_metrics']['calibration/pooledECE']
        > 0
    )
    assert json.loads((tmp_path / 'test_step_2.json').read_text())['protocol']['adaptation']
    command = ['predict', work_dir / 'step_2.pth', shapes_root / 'val/images', '--out']
    for name, flags in (('adapted', ['--adapt', 'full', 'iterations=2']), ('plain', [])):
        assert main(list(map(str, [*command, tmp_path / name, *flags]))) == 0
    assert (load_masks(tmp_path / 'adapted') == load_masks(tmp_path / 'tested')).mean() > 0.9995
    assert not np.array_equal(load_masks(tmp_path / 'adapted'), load_masks(tmp_path / 'plain'))

    mious = [
        apis.test(
            mmseg_checkpoint_dir / 'model.py',
            mmseg_checkpoint_dir / 'model.pth',
            tmp_path,
            options=options,
        )['mIoU']
        for options in ({}, *({'adaptation': {'level': 'san', 'alpha': a}} for a in (0, 1)))
    ]
    assert mious[0] == pytest.approx(mious[1], abs=0.02) and mious[0] != mious[2]
