"""The neck's modules, its sampling and its metric."""

import collections
import itertools
import re

import numpy as np
import pytest
import torch
from helpers import ROOT, add_neck, make_three_step_config
from mmengine.evaluator import Evaluator
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.structures import PixelData
from mmseg.registry import DATASETS, MODELS
from mmseg.structures import SegDataSample
from PIL import Image
from torch.testing import assert_close

from benchmarks import reference_rcil
from mmcsseg import InputError, apis
from mmcsseg.datasets import UniformClassDataset, UniformClassSampler
from mmcsseg.datasets.samplers.uniform_class_sampler import compute_class_centers
from mmcsseg.evaluation import BoundaryFScore
from mmcsseg.models.segmentors.body_edge_encoder_decoder import BodyEdgeSupervision

ENC_HEAD = {'type': 'EncHead', 'in_channels': [32], 'in_index': [1], 'channels': 8}
RELEASED_KEY_PATTERNS = {
    'squeeze_body_edge': 'body',
    'flow_make': 'flow',
    r'down\.0': 'down.0.conv',
    r'down\.1': 'down.0.norm',
    r'down\.3': 'down.1.conv',
    r'down\.4': 'down.1.norm',
    'bot_fine': 'edge.fine',
    'edge_fusion': 'edge.fusion',
    r'dsn_seg_body\.0': 'body.conv',
    r'dsn_seg_body\.1': 'body.norm',
    r'dsn_seg_body\.3': 'conv_seg',
    r'edge_out\.0': 'edge.hidden.conv',
    r'edge_out\.1': 'edge.hidden.norm',
    r'edge_out\.3': 'edge.out',
    r'final_seg\.0': 'convs.0.conv',
    r'final_seg\.1': 'convs.0.bn',
    r'final_seg\.3': 'convs.1.conv',
    r'final_seg\.4': 'convs.1.bn',
    r'final_seg\.6': 'conv_seg',
}


@pytest.fixture(autouse=True)
def mmseg_scope():
    init_default_scope('mmseg')


def load_released_weights(module, released, *prefixes):
    state = {k: v for k, v in released.items() if k.startswith(prefixes or '')}
    for pattern, replacement in RELEASED_KEY_PATTERNS.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    if 'conv_seg.weight' in state:
        state['conv_seg.bias'] = torch.zeros(len(state['conv_seg.weight']))
    module.double().load_state_dict(state)
    return module.eval()


def build_model(config):
    return revert_sync_batchnorm(MODELS.build(config.model))


def make_batch(classes=6, size=64):
    labels = torch.randint(classes, (2, 1, 4, 4)).repeat_interleave(size // 4, 2)
    samples = [
        SegDataSample(gt_sem_seg=PixelData(data=item.repeat_interleave(size // 4, 2)))
        for item in labels
    ]
    return torch.randn(2, 3, size, size), samples


def test_body_generation_matches_reference(reference):
    case = reference('split')
    module = load_released_weights(
        MODELS.build({'type': 'BodyGeneration', 'channels': 4}), reference('split.w')
    )
    expected = case['body'], case['edge'], case['flow']
    assert_close(tuple(module(case['x'])), expected, rtol=1e-9, atol=1e-9)


def test_neck_and_heads_match_reference(reference):
    case, released = reference('head'), reference('head.w')
    identity_head = {
        'type': 'FCNHead',
        'in_channels': 6,
        'channels': 6,
        'num_convs': 0,
        'concat_input': False,
    }
    neck = MODELS.build(
        {'type': 'BodyEdgeNeck', 'low_channels': 6, 'fine_channels': 3, 'context': identity_head}
    )
    head = MODELS.build(
        {
            **identity_head,
            'in_channels': 12,
            'num_convs': 2,
            'num_classes': 5,
            'norm_cfg': {'type': 'BN'},
        }
    )
    features = load_released_weights(neck, released, 'squeeze', 'bot_fine', 'edge_fusion')(
        (case['low'], case['feat'])
    )
    supervision = load_released_weights(
        BodyEdgeSupervision(neck, 5, 6), released, 'dsn', 'edge_out'
    )
    actual = (
        load_released_weights(head, released, 'final_seg')(features),
        *supervision.compute_logits(features),
    )
    for name, logits in zip(('seg', 'body', 'edge'), actual, strict=True):
        assert_close(
            reference_rcil.upsample(logits, (32, 40), True),
            case[f'{name}_logit'],
            rtol=1e-9,
            atol=1e-9,
        )


def test_parameter_counts_match_published_model():
    with torch.device('meta'):
        model = build_model(apis.load_config('mmcsseg::body_edge/deeplabv3plus_r50_cityscapes.py'))
    heads = model.supervision
    groups = [
        [model.neck.body],
        [model.neck.edge],
        [model.decode_head],
        [heads.body, heads.conv_seg],
        [heads.edge],
    ]
    counts = [sum(p.numel() for module in group for p in module.parameters()) for group in groups]
    # Our two classifiers have a bias.
    assert counts == [15_360, 90_112, 1_775_360 + 19, 595_200 + 19, 110_736]


@pytest.mark.parametrize(
    'context',
    [
        {'type': 'PSPHead'},
        {'type': 'FCNHead'},
        {'type': 'NLHead'},
        {'type': 'DepthwiseSeparableASPPHead', 'c1_in_channels': 16, 'c1_channels': 4},
        {'type': 'UPerHead', 'in_channels': [16, 32], 'in_index': [0, 1]},
    ],
    ids=lambda context: context['type'],
)
def test_neck_trains_all_parameters_with_any_context(context):
    model = build_model(
        add_neck(make_three_step_config(''), **{'in_channels': 32, 'channels': 16, **context})
    )
    model.init_weights()
    sum(model(*make_batch(), mode='loss').values()).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


def test_shared_cross_entropy_equals_separate_losses():
    model, data = build_model(add_neck(make_three_step_config(''))), make_batch()
    shared = model.parse_losses(model(*data, mode='loss'))[0]
    model.decode_head.loss_decode = torch.nn.ModuleList([model.decode_head.loss_decode])
    separate = model(*data, mode='loss')
    assert 'decode.loss_hard_pixels' in separate
    assert_close(model.parse_losses(separate)[0], shared)


def test_predict_skips_body_and_edge_heads():
    model, calls = build_model(add_neck(make_three_step_config(''))).eval(), []
    for module in model.supervision.modules():
        module.register_forward_hook(lambda module, *_: calls.append(module))
    images, samples = make_batch()
    assert model(images, mode='predict')[0].pred_sem_seg.shape == (64, 64) and not calls
    model(images, samples, mode='loss')
    assert calls


@pytest.mark.parametrize(
    ('options', 'size', 'message'),
    [
        ({}, 24, 'a feature map of 6x6, but needs 7x7'),
        ({'model.neck.in_channels': 32}, 64, 'either a context or in_channels'),
        ({'model.neck': None}, 64, 'needs model.neck.type'),
        ({'model.neck.context': {'_delete_': True, **ENC_HEAD}}, 64, 'EncHead'),
        ({'model.decode_head.out_channels': 1}, 64, 'out_channels=1'),
    ],
)  # fmt: skip
def test_neck_rejects_invalid_config(options, size, message):
    config = apis.load_config(add_neck(make_three_step_config('')), options)
    with pytest.raises(InputError, match=message):
        build_model(config)(*make_batch(size=size), mode='loss')


def test_compute_class_centers_matches_reference(reference):
    case, labels = reference('uniform'), np.load(ROOT / 'tests/data/decouple.npz')['label'][0]
    full_tiles, partial = (
        compute_class_centers(labels, 5, int(case['tile']), kept) for kept in (False, True)
    )
    assert sorted(full_tiles) == sorted(map(tuple, case['centroids'].tolist()))
    assert set(partial) > set(full_tiles)


@pytest.fixture
def camvid(tmp_path):
    """44 images of sky with a void border; one has a small car."""
    for directory in ('images', 'labels'):
        (tmp_path / directory).mkdir()
    for index in range(44):
        mask = np.pad(np.zeros((58, 118), np.uint8), 1, constant_values=11)
        mask[40:48, 100:108] = 8 if index == 7 else 0
        Image.new('RGB', (120, 60)).save(tmp_path / f'images/{index:02}.png')
        Image.fromarray(mask).save(tmp_path / f'labels/{index:02}.png')
    return {
        'type': 'CamVidDataset',
        'data_root': str(tmp_path),
        'data_prefix': {'img_path': 'images', 'seg_map_path': 'labels'},
        'pipeline': [
            {'type': 'LoadImageFromFile'},
            {'type': 'LoadAnnotations'},
            {
                'type': 'RandomResize',
                'scale': (120, 60),
                'ratio_range': (0.7, 2.0),
                'keep_ratio': True,
            },
            {'type': 'RandomFlip', 'prob': 0.5},
            {'type': 'RandomCrop', 'crop_size': 16},
        ],
    }


def test_uniform_sampler_oversamples_rare_class(camvid):
    dataset = UniformClassDataset(camvid)
    (car,) = dataset.items_by_class[8]
    # Half of 44 over 11 classes is 2 each. Nine classes are absent, and shorten the epoch.
    epoch = list(itertools.islice(UniformClassSampler(dataset, seed=0), 26))
    assert epoch.count(car) == 2
    assert list(collections.Counter(i for i in epoch if i < 44).values()) == [1] * 22
    np.random.seed(0)
    for _ in range(30):
        assert {8} <= set(np.unique(dataset[car]['gt_seg_map'])) <= {0, 8, 255}


@pytest.mark.parametrize(('fraction', 'length', 'crops'), [(0, 44, 0), (0.1, 42, 1), (1, 8, 4)])
def test_uniform_sampler_follows_crop_fraction(camvid, fraction, length, crops):
    dataset = UniformClassDataset(camvid)
    epoch = list(itertools.islice(UniformClassSampler(dataset, fraction, seed=0), length))
    assert epoch.count(dataset.items_by_class[8][0]) == crops


def test_uniform_sampling_rejects_invalid_config(camvid):
    with pytest.raises(InputError, match='partial_tiles=True'):
        UniformClassDataset(camvid, partial_tiles=False)
    with pytest.raises(InputError, match='RandomCrop'):
        UniformClassDataset({**camvid, 'pipeline': camvid['pipeline'][:2]})
    with pytest.raises(InputError, match='wrapped in UniformClassDataset'):
        UniformClassSampler(DATASETS.build(camvid))


def compute_f_scores(predicted, target):
    evaluator = Evaluator(BoundaryFScore(tolerances=(0, 1, 3)))
    evaluator.dataset_meta = {'classes': ['a', 'b', 'absent']}
    maps = {'pred_sem_seg': predicted, 'gt_sem_seg': target}
    evaluator.process([SegDataSample(**{k: PixelData(data=v[None]) for k, v in maps.items()})])
    return list(evaluator.evaluate(1).values())


def test_boundary_f_score_matches_known_values():
    target = (torch.arange(40) >= 20).long().repeat(10, 1)
    shifted, striped, banded = (target.clone() for _ in range(3))
    shifted[:, 20:22], striped[:, 5:10], banded[:, 18:22] = 0, 1, 255
    assert (
        compute_f_scores(target.float(), target)
        == compute_f_scores(target, banded)
        == [100, 100, 100]
    )
    assert compute_f_scores(shifted, target) == [0, 0, 100]
    assert compute_f_scores(striped, target) == [50, 50, 50]
    assert compute_f_scores(target * 0, target) == [0, 0, 0]
    assert compute_f_scores(target, torch.full_like(target, 255)) == []
