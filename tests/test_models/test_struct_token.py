"""The StructToken head, and converting its released checkpoints."""

import copy

import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from mmengine.runner.checkpoint import load_state_dict
from mmseg.apis import inference_model, init_model
from mmseg.registry import MODELS
from PIL import Image
from torch.testing import assert_close

from benchmarks import reference_struct_token
from mmcsseg import InputError, apis, convert
from mmcsseg.models import StructTokenHead
from mmcsseg.models.utils import pretrained
from mmcsseg_cli import main

VARIANTS = ['cse', 'sse', 'pwe']


def build_head(**changes):
    init_default_scope('mmseg')
    sizes = {
        'in_channels': 6,
        'channels': 8,
        'num_classes': 4,
        'token_size': (4, 6),
        'num_blocks': 2,
    }
    return StructTokenHead(**{**sizes, 'added_channels': 8, **changes})


@pytest.mark.parametrize('variant', VARIANTS)
@pytest.mark.parametrize(('case', 'prefix'), [('native', ''), ('resized', 'decode_head.')])
def test_head_values_and_gradients_match_reference(reference, variant, case, prefix):
    width, channels, classes, blocks, ratio, *size = reference(variant)['config'].tolist()
    head = build_head(
        in_channels=width, channels=channels, num_classes=classes, num_blocks=blocks,
        mlp_ratio=ratio, token_size=size, variant=variant,
    ).double().eval()  # fmt: skip
    released = {prefix + key: value for key, value in reference(f'{variant}.w').items()}
    head.load_state_dict(convert.struct_token_head(released))
    data = reference(f'{variant}.{case}')
    out = head([data['x'].requires_grad_()])
    actual = out, *torch.autograd.grad(out, data['x'], data['grad_out'])
    assert_close(actual, (data['out'], data['grad_x']), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ('size', 'counts'),
    [
        ('t', [3_401_460, 8_414_676, 6_963_228]),
        ('s', [8_062_068, 19_476_372, 15_979_740]),
        ('b', [26_451_828, 55_976_724, 45_735_516]),
        ('l', [45_515_508, 91_046_292, 74_342_620]),
    ],
)
def test_parameter_counts_match_published_models(size, counts):
    config = apis.load_config(f'mmcsseg::struct_token/vit_{size}_ade20k.py').model.decode_head
    with torch.device('meta'):
        heads = [MODELS.build({**config, 'variant': variant}) for variant in VARIANTS]
    assert [sum(p.numel() for p in head.parameters()) for head in heads] == counts


@pytest.mark.parametrize('variant', VARIANTS)
@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
def test_head_is_finite_in_half_precision(variant, dtype):
    head = build_head(variant=variant, num_classes=150)
    head.resize_classes(151)
    with torch.autocast('cpu', dtype):
        out = head([30 * torch.randn(2, 6, 5, 3)])
    out.logsumexp(1).mean().backward()
    assert all(x.isfinite().all() for x in (out, *(p.grad for p in head.parameters())))


@pytest.mark.parametrize('variant', VARIANTS)
def test_resize_classes_preserves_logits_and_predictions(variant):
    head, x = build_head(variant=variant).eval(), [torch.randn(2, 6, 7, 5)]
    for total in (5, 8):
        before = head(x)
        head.resize_classes(total)
        assert head(x).shape[1] == total
        assert torch.equal(head(x)[:, : before.shape[1]], before)
        assert torch.equal(head(x).argmax(1), before.argmax(1))
    fresh = build_head(variant=variant, num_classes=8).eval()
    ungrown = copy.deepcopy(fresh)
    for source in (head, ungrown):
        fresh.load_state_dict(source.state_dict())
        assert torch.equal(fresh(x), source(x))


@pytest.mark.parametrize('changes', [{'num_classes': 1}, {'num_classes': 2, 'out_channels': 1}])
def test_head_rejects_single_output(changes):
    with pytest.raises(InputError, match='with one output'):
        build_head(**changes)


def test_grown_head_requires_class_groups_for_training():
    grown, x = build_head(), [torch.randn(2, 6, 4, 6)]
    grown.resize_classes(6)
    unprepared, prepared = build_head(num_classes=6), build_head(num_classes=6, class_groups=[4, 2])
    parameters = set(prepared.parameters())
    for head in (unprepared, prepared):
        load_state_dict(head, grown.state_dict())
    with pytest.raises(InputError, match=r'class_groups=\[4, 2\]'):
        unprepared(x)
    assert prepared(x).shape[1] == 6 and set(prepared.parameters()) == parameters


def test_load_state_dict_warns_on_class_count_mismatch():
    with pytest.warns(UserWarning, match='has 5 classes, not 4'):
        load_state_dict(build_head(), build_head(num_classes=5).state_dict())


def test_head_warns_on_two_outputs():
    with pytest.warns(UserWarning, match='little more than a sign'):
        build_head(num_classes=2)


@pytest.mark.parametrize(
    'changes',
    [
        {'variant': 'cse'},
        {'variant': 'sse'},
        {'channels': 12},
        {'num_blocks': 1},
        {'token_size': (4, 4)},
    ],
)
def test_load_state_dict_rejects_mismatched_architecture(changes):
    ((name, _),) = changes.items()
    with pytest.raises(InputError, match=f'set decode_head.{name} to match'):
        load_state_dict(build_head(), build_head(**changes).state_dict())


def test_timm_weights_reproduce_features_in_mmseg_vit(monkeypatch):
    timm_model = pretrained.create_timm_model('test_vit').eval()
    monkeypatch.setattr(pretrained, 'create_timm_model', lambda *_, **__: timm_model)
    mmseg_model = MODELS.build({
        **apis.load_config('mmcsseg::struct_token/vit_t_ade20k.py').model.backbone, 'img_size': 160,
        'embed_dims': 64, 'num_layers': 6, 'num_heads': 2, 'mlp_ratio': 3, 'final_norm': True,
    })  # fmt: skip
    mmseg_model.init_weights()
    mmseg_model.eval()
    x = torch.randn(1, 3, 160, 160)
    assert_close(
        mmseg_model(x)[0].flatten(2).mT, timm_model.forward_features(x)[:, 1:], rtol=1e-4, atol=1e-4
    )


def save_released_model(path, width, variant, meta):
    torch.manual_seed(0)
    config = apis.load_config('mmcsseg::struct_token/vit_t_ade20k.py').model.backbone
    config.update(img_size=64, embed_dims=width, num_heads=width // 64, num_layers=1, init_cfg=None)
    model = torch.nn.ModuleDict({
        'backbone': MODELS.build(config),
        'decode_head': reference_struct_token.Head(variant, 150, width, (4, 4)),
    })  # fmt: skip
    torch.save({'meta': meta, 'state_dict': model.state_dict()}, path)
    return model.eval()


def test_convert_preserves_predictions(tmp_path):
    text = """img_norm_cfg = dict(mean=[1, 2, 3], std=[1, 1, 1], to_rgb=True)
test_pipeline = [dict(
    type='Normalize',
    mean=[100.0, 110, 120], std=[50, 60, 70.5], to_rgb=True)]
1 / 0"""
    released = save_released_model(tmp_path / 'released.pth', 64, 'cse', {'config': text})
    assert main(['convert', str(tmp_path / 'released.pth'), '--out', str(tmp_path)]) == 0
    pixels = torch.randint(256, (64, 64, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(tmp_path / 'a.png')
    x = (pixels - torch.tensor([100.0, 110, 120])) / torch.tensor([50, 60, 70.5])
    logits = released.decode_head(released.backbone(x.permute(2, 0, 1)[None])[0])
    expected = torch.nn.functional.interpolate(logits, 64, mode='bilinear')[0]

    model = init_model(tmp_path / 'config.py', str(tmp_path / 'model.pth'), 'cpu')
    actual = inference_model(model, str(tmp_path / 'a.png')).seg_logits.data
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    # ADE20K's masks reserve 0 for unlabeled pixels.
    result = apis.predict(tmp_path / 'model.pth', tmp_path / 'a.png', tmp_path / 'out')
    mask = np.array(Image.open(result.masks[tmp_path / 'a.png']))
    assert (mask == expected.argmax(0).numpy() + 1).mean() > 0.99

    with pytest.raises(InputError, match='convert it with'):
        init_model(tmp_path / 'config.py', str(tmp_path / 'released.pth'), 'cpu')
    with pytest.raises(InputError, match='exists: choose another'):
        apis.convert(tmp_path / 'released.pth', tmp_path)
    with pytest.raises(InputError, match='not a released StructToken model'):
        apis.convert(tmp_path / 'model.pth', tmp_path / 'again')


def test_convert_infers_or_requires_missing_normalization(tmp_path):
    def convert_and_get_mean(width, **flags):
        save_released_model(tmp_path / 'released.pth', width, 'cse', {})
        _, config = apis.convert(tmp_path / 'released.pth', tmp_path / str(width), **flags)
        return apis.load_config(config).model.data_preprocessor.mean[0]

    with pytest.raises(InputError, match='--normalisation'):
        convert_and_get_mean(64)
    assert (convert_and_get_mean(64, normalisation='half'), convert_and_get_mean(192)) == (
        127.5,
        123.675,
    )
