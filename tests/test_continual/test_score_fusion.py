"""Score fusion: the layer, the frozen base and the memory."""

import shutil

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    FIT,
    MEMORY,
    load_images,
    load_masks,
    load_step_results,
    load_weights,
    make_directory_spec,
    make_three_step_config,
    predict_with_onnx,
)
from mmengine.registry import init_default_scope
from mmseg.apis import inference_model, init_model
from mmseg.registry import MODELS
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.continual.feature_cache import FeatureCache
from mmcsseg.continual.fusion_search import fusion_loss
from mmcsseg.inference.loaded_model import LoadedModel
from mmcsseg.models import ScoreFusion
from mmcsseg.models.layers.score_fusion import concat_branch_outputs
from mmcsseg.ops import score_fusion as fusion

EXACT = {'rtol': 1e-9, 'atol': 1e-9}


def build_fusion_layer(data, pooler, **options):
    """Return the layer with the cross weights in ``data``, the branches' outputs, and the weights' slices."""
    branches = range(sum(key.startswith('classes') for key in data))
    classes, features = ([data[f'{name}{d}'] for d in branches] for name in ('classes', 'h'))
    width = features[0].shape[1]
    layer = ScoreFusion(
        [c.tolist() for c in classes], [width] * len(classes), pooler=pooler, **options
    )
    layer.double().requires_grad_(False)
    starts = np.cumsum([0, *map(len, classes)])
    blocks = {
        f'V{d}_{e}': (slice(starts[d], starts[d + 1]), slice(e * width, (e + 1) * width))
        for d in branches
        for e in branches
        if d != e
    }
    for name, block in blocks.items():
        layer.cross[block] = data[name]
    outputs = [
        F.linear(*map(fusion.normalize_and_scale, (h.movedim(1, -1), data[f'W{d}']))).movedim(-1, 1)
        for d, h in enumerate(features)
    ]
    return layer, outputs, features, blocks


@pytest.mark.parametrize('case', ['two', 'overlap_max', 'overlap_mean', 'three', 'three_missing'])
def test_fusion_values_and_gradients_match_authors(reference, case):
    data, pairs = reference(case), reference('')['alpha_beta']
    layer, outputs, features, blocks = build_fusion_layer(data, 'mean' if 'mean' in case else 'max')
    torch.testing.assert_close(layer(outputs, features), data['logits'], **EXACT)
    torch.testing.assert_close(
        layer([z[:1] for z in outputs], [h[:1] for h in features]), data['logits'][:1]
    )
    z, f = concat_branch_outputs(outputs, features, torch.float64)
    route = fusion.compute_branch_maxima(
        fusion.apply_cross_weights(z, f, layer.cross), layer.classes
    )
    torch.testing.assert_close(route, data['route'], **EXACT)

    cache = FeatureCache(
        z, f, F.one_hot(data['y'], layer.num_classes).bool(), data['split'], *[None] * 3
    )
    cross = layer.cross.repeat(len(pairs), 1, 1).requires_grad_()
    losses = fusion_loss(layer, cross, cache, *pairs.T, scope='all')
    torch.testing.assert_close(losses, data['loss'], **EXACT)
    gradient = torch.autograd.grad(losses.sum(), cross)[0]
    for name, (rows, columns) in blocks.items():
        torch.testing.assert_close(gradient[:, rows, columns], data[f'grad_{name}'], **EXACT)


@pytest.mark.parametrize('pooler', ['max', 'margin'])
def test_dense_fusion_matches_reference(reference, pooler):
    layer, outputs, features, _ = build_fusion_layer(reference('dense'), pooler)
    torch.testing.assert_close(
        layer(outputs, features), reference('dense')[f'logits_{pooler}'], **EXACT
    )


def test_routers_match_reference(reference):
    data, router = reference('two'), reference('router')
    layer, outputs, features, _ = build_fusion_layer(data, 'max', router='learned')
    torch.testing.assert_close(outputs, [router['z0'], router['z1']], **EXACT)
    loss = fusion.routing_loss(router['logits'], data['split'])
    torch.testing.assert_close(loss, router['loss'], **EXACT)

    layer.load_state_dict({f'route_{k}': router[k] for k in ('weight', 'bias')}, strict=False)
    tops = torch.stack([data[f'classes{d}'][z.argmax(1)] for d, z in enumerate(outputs)], 1)
    confidence = torch.stack([z.softmax(1).amax(1) for z in outputs], 1)
    for layer.router, route in (('learned', router['logits']), ('confidence', confidence)):
        assert torch.equal(
            layer(outputs, features).argmax(1), tops.gather(1, route.argmax(1, True))[:, 0]
        )


def test_dense_router_selects_among_foreground_branches():
    layer = ScoreFusion([[0, 1], [0, 2]], [1, 1], pooler='margin', router='confidence')
    outputs = [torch.tensor([[9.0, 0], [9, 0], [0, 1]]), torch.tensor([[0.0, 1], [1, 0], [0, 3]])]
    assert layer(outputs, [torch.ones(3, 1)] * 2).argmax(1).tolist() == [2, 0, 2]


def make_fusion_config(shapes_root, base, options=None):
    settings = {
        'scenario.order': [4, 2, 5, 1, 3],
        'load_from': str(base),
        'later_steps.max_iters': 40,
    }
    return make_three_step_config(shapes_root, {**settings, **(options or {})}, 'score_fusion')


@pytest.mark.parametrize(
    ('cut', 'fit'), [('backbone.layer2', {}), ('decode_head', FIT), ('decode_head.conv_seg', FIT)]
)
def test_base_is_frozen_and_predictions_change_only_to_new_classes(
    rcil_run, shapes_root, tmp_path, cut, fit
):
    base = rcil_run[1] / 'step_0.pth'
    options = {**fit, 'model.cut': cut, 'method.statistics': None}
    if fit:  # With nothing held out, the trained weights are kept for certain.
        options['method.fit'] = {'type': 'FusionFit', 'iterations': 30, 'held_out': 0}
    apis.train(make_fusion_config(shapes_root, base, options), tmp_path)
    last = load_weights(tmp_path / 'step_2.pth')
    assert all(torch.equal(last[key], value) for key, value in load_weights(base).items())
    assert last['fusion.cross'].any() == bool(fit)
    assert any(key.startswith('branches.0.backbone.layer2') for key in last) == ('layer' in cut)
    assert any(key.startswith('branches.0.decode_head') for key in last) == ('conv_seg' not in cut)

    masks = []
    for step, path in enumerate([base, tmp_path / 'step_1.pth', tmp_path / 'step_2.pth']):
        apis.predict(path, shapes_root / 'val/images', tmp_path / str(step))
        masks.append(load_masks(tmp_path / str(step)))
    for before, after, new in zip(masks, masks[1:], (1, 3), strict=False):
        assert set(after[before != after]) <= {new}
    assert 'conv_seg' in cut or (masks[0] != masks[2]).any()

    model, calls = LoadedModel.open(tmp_path / 'step_2.pth').model, []
    model.backbone.layer1[0].conv1.register_forward_hook(lambda *_: calls.append(1))
    model(torch.randn(1, 3, 32, 32))
    assert len(calls) == 1


@pytest.mark.onnx
def test_repeated_classes_with_memory_predict_export_and_learn(rcil_run, shapes_root, tmp_path):
    steps = {'scenario.order': None, 'scenario.steps': [[4, 2, 5], [1, 2], [3]]}
    config = make_fusion_config(shapes_root, rcil_run[1] / 'step_0.pth', {**MEMORY, **steps})
    apis.train(config, tmp_path / 'run')
    last, path = load_step_results(tmp_path / 'run')[-1], tmp_path / 'run/step_2.pth'
    assert last['groups']['overlapping'] == last['iou']['square'] and last['stored_images'] > 6
    assert last['groups']['mean'] == pytest.approx(np.mean(list(last['groups'].values())[:3]))
    points = last['operating_points']
    assert all(points[p][p] >= points['training-free'][p] for p in ('all', 'balanced', 'mean'))
    assert apis.report(tmp_path / 'run').stat().st_size > 1000

    apis.predict(path, shapes_root / 'val/images', tmp_path / 'masks')
    expected = load_masks(tmp_path / 'masks')
    apis.export(path, tmp_path / 'out')
    assert (
        predict_with_onnx(tmp_path / 'out/model.onnx', shapes_root / 'val/images') == expected
    ).mean() > 0.999
    mmseg_model = init_model(str(tmp_path / 'run/config.py'), str(path), 'cpu')
    mmseg_model.cfg.test_pipeline = config.test_pipeline
    image = load_images(shapes_root / 'val')[0].permute(1, 2, 0).numpy()
    assert (
        inference_model(mmseg_model, image).pred_sem_seg.data[0].numpy() == expected[0]
    ).mean() > 0.999

    dataset = make_directory_spec(shapes_root / 'val', '1=coin', others='background')
    apis.learn(dataset, tmp_path / 'more.pth', start=path, options={'later_steps.max_iters': 2})
    more = load_weights(tmp_path / 'more.pth')
    assert 'branches.2.classifier.weight' in more
    assert all(torch.equal(more[k], v) for k, v in load_weights(path).items() if k.startswith('b'))


@pytest.mark.parametrize('router', ['confidence', 'learned'])
def test_router_uses_branches_of_another_run(rcil_run, shapes_root, tmp_path, router):
    base = rcil_run[1] / 'step_0.pth'
    apis.train(
        make_fusion_config(shapes_root, base, {'later_steps.max_iters': 2}), tmp_path / 'first'
    )
    options = {'model.router': router, 'method.branch.weights': str(tmp_path / 'first/step_2.pth')}
    apis.train(
        make_fusion_config(shapes_root, base, options | (MEMORY if router == 'learned' else {})),
        tmp_path / 'next',
    )
    first, second = (load_weights(tmp_path / run / 'step_2.pth') for run in ('first', 'next'))
    assert all(torch.equal(second[key], value) for key, value in first.items())
    assert router == 'confidence' or second['fusion.route_weight'].any()


def test_image_memory_is_seeded_and_reports_changed_images(rcil_run, shapes_root, tmp_path):
    shutil.copytree(shapes_root, tmp_path / 'data')
    options = {**MEMORY, 'later_steps.max_iters': 1, 'last_step': 1}
    config = make_fusion_config(tmp_path / 'data', rcil_run[1] / 'step_0.pth', options)

    def train_and_load_memory(run, seed):
        apis.train(config, tmp_path / run, options={'randomness.seed': seed})
        parts = torch.load(tmp_path / run / 'step_1.pth', weights_only=True)['parts']
        return [i for step in parts['memory:ImageMemory']['_extra_state']['steps'] for i in step]

    first, again, other = (train_and_load_memory(*run) for run in (('a', 1), ('b', 1), ('c', 2)))
    assert [i['path'] for i in first] == [i['path'] for i in again] != [i['path'] for i in other]
    for image in first:
        target = np.asarray(Image.open(image['path'].replace('images', 'masks')[:-3] + 'png'))
        table = np.array([[0, 0, 2, 0, 1, 3], [0, 4, 0, 0, 0, 0]][image['step']])
        assert np.array_equal(cv2.imdecode(image['labels'].numpy(), -1), table[target])

    lost = tmp_path / first[0]['path']
    for damage, problem in (
        (lambda: Image.new('RGB', (48, 48)).save(lost), 'has changed'),
        (lost.unlink, 'is missing'),
    ):
        damage()
        with pytest.raises(InputError, match=f'{lost.name} of step 0 {problem}'):
            apis.train(
                config, tmp_path / 'a', resume=True, options={'last_step': 2, 'randomness.seed': 1}
            )


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'load_from': 'absent.pth'}, 'absent.pth does not exist'),
        ({'model.cut': 'backbone.layer7'}, "model.cut names 'backbone.layer7'"),
        ({'model.type': 'EncoderDecoder'}, 'FusedEncoderDecoder'),
        ({'model.router': 'learned'}, 'needs images of every step'),
    ],
)
def test_train_rejects_invalid_fusion_option(rcil_run, shapes_root, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        apis.train(make_fusion_config(shapes_root, rcil_run[1] / 'step_0.pth', options), tmp_path)


def test_mmseg_checkpoint_is_base_with_batch_of_one(mmseg_checkpoint_dir, shapes_root, tmp_path):
    options = {
        'scenario.order': None,
        'scenario.steps': [[1, 2], [3]],
        'train_dataloader.batch_size': 1,
    }
    apis.train(
        make_fusion_config(
            shapes_root, mmseg_checkpoint_dir / 'model.pth', options | {'method.statistics': None}
        ),
        tmp_path,
    )
    assert len(load_step_results(tmp_path)[-1]['iou']) == 4


@pytest.mark.parametrize(
    ('base_config', 'cut'),
    [
        ('deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py', 'backbone.layer4'),
        ('hrnet/fcn_hr18s_4xb2-40k_cityscapes-512x1024.py', 'backbone.stage4'),
        ('segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py', 'backbone.layers.3'),
    ],
)
def test_any_mmseg_model_can_be_cut(base_config, cut):
    init_default_scope('mmseg')
    config = apis.load_config(f'mmseg::{base_config}', {'model.pretrained': None, 'model.cut': cut})
    model = MODELS.build({**config.model, 'type': 'FusedEncoderDecoder'})
    model.eval()
    count, images = model.num_classes, torch.randn(1, 3, 64, 96)
    before = model(images)
    model.add_branch(range(count), [0, count], 1, count + 1)
    torch.testing.assert_close(model(images)[:, :count], before - before[:, :1])
    branch_size, base_size = (
        sum(p.numel() for p in m.backbone.parameters()) for m in (model.branches[0], model)
    )
    assert 0 < branch_size < base_size
