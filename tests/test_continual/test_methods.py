"""The parts on unmodified mmseg models, and the ways in which they could be silently wrong."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    build_learner_after_step_0,
    load_step_results,
    load_weights,
    make_three_step_config,
    train_with_callback,
)
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from benchmarks import reference_rcil
from mmcsseg import InputError, apis, ops
from mmcsseg.compat import strip_scopes
from mmcsseg.continual import Batch, Learner, Outputs, StepContext
from mmcsseg.datasets import ScenarioData
from mmcsseg.datasets.metainfo import collect_class_metadata
from mmcsseg.datasets.samplers import PadCollator
from mmcsseg.engine.options import validate_config
from mmcsseg.models import PixelCrossEntropy, PooledCubeLoss, RCConv

CONFIG_PATHS = sorted(
    p.relative_to(ROOT) for p in ROOT.glob('configs/*/*.py') if p.parent.name != '_base_'
)


@pytest.mark.parametrize('case', [0, 1])
def test_background_init_matches_authors(reference, case):
    data = reference(f'init.{case}')
    (num_old, width), num_new = data['old_weight'].shape[:2], int(data['n_new'])
    classes = ['background', *map(str, range(num_old + num_new - 1))]
    learner = build_learner_after_step_0(
        classes,
        f'{num_old - 1}-{num_new}',
        {'model.decode_head.channels': width, 'method.init.odds': 1},
    )
    head = learner.model.decode_head
    head.conv_seg.load_state_dict({'weight': data['old_weight'], 'bias': data['old_bias']})
    learner.begin_step()
    expected = {key: data[key].float() for key in ('weight', 'bias')}
    torch.testing.assert_close(dict(head.conv_seg.state_dict()), expected, rtol=1e-5, atol=1e-7)


def test_teacher_is_model_before_step_transition():
    published = {'method.rc_blocks.first_step': 0, 'method.rc_blocks.keep_function': False}
    learner = build_learner_after_step_0(['background', 'a', 'b'], '1-1', published)
    for block in (m for m in learner.model.modules() if isinstance(m, RCConv)):
        block.reset_parameters()
    images = torch.randn(2, 3, 32, 32)
    before = learner.model(images)
    learner.begin_step()
    learner.train()
    torch.testing.assert_close(learner.teacher(images), before)
    assert not torch.allclose(learner.eval().model(images)[:, 1], before[:, 1], atol=1e-5)


def test_channel_0_is_ordinary_class_without_background():
    learner = build_learner_after_step_0(
        ['road', 'sky', 'tree', 'car'],
        '3-1',
        {'method.loss.distill_weight': 10, 'method.loss.spare_new': False},
    )
    old = copy.deepcopy(learner.model.decode_head.conv_seg)
    learner.begin_step()
    grown = learner.model.decode_head.conv_seg
    assert torch.equal(grown.bias[:3], old.bias)
    torch.testing.assert_close(grown.weight[3], old.weight.mean(0))

    logits, teacher = torch.randn(2, 4, 8, 8), torch.randn(2, 3, 8, 8)
    labels = torch.tensor([3, ops.ANY_OLD])[torch.randint(2, (2, 8, 8))]
    taps = {'backbone': [torch.randn(2, 4, 8, 8)], 'features': [torch.randn(2, 4, 8, 8)]}

    def compute_losses(order):
        batch = Batch(
            None, labels, Outputs(logits[:, [*order, 3]], taps), Outputs(teacher[:, order], taps)
        )
        batch.labels = learner.parts['labels'].relabel(learner, batch)
        batch.cross_entropy = PixelCrossEntropy(batch.student.logits, batch.labels, 3, False)
        return {k: v for part in learner.method for k, v in part.losses(learner, batch).items()}

    # Nothing may change when another old class takes channel 0.
    torch.testing.assert_close(compute_losses([0, 1, 2]), compute_losses([1, 2, 0]))
    cross_entropy = reference_rcil.unbiased_cross_entropy(
        logits, labels.masked_fill(labels == ops.ANY_OLD, 0), 3
    )
    expected = cross_entropy + learner.parts['loss'].distill_weight * reference_rcil.distillation(
        logits, teacher
    )
    torch.testing.assert_close(compute_losses([0, 1, 2])['loss_pixel'], expected)
    assert PooledCubeLoss()([logits, logits], [logits, logits[:, :3]], background=False) == 0


def test_finetune_ignores_unannotated_pixels():
    learner = build_learner_after_step_0(['road', 'sky', 'car'], '2-1', method='finetune')
    learner.begin_step()
    images, labels = (
        torch.randn(2, 3, 32, 32),
        torch.tensor([2, ops.ANY_OLD])[torch.randint(2, (2, 32, 32))],
    )
    logits = reference_rcil.upsample(learner.model(images), (32, 32))
    expected = F.cross_entropy(logits, labels, ignore_index=ops.ANY_OLD, reduction='none').mean()
    torch.testing.assert_close(learner(images, labels)['loss_pixel'], expected)


def test_step_0_loss_matches_mmseg_with_padding_and_auxiliary_head():
    auxiliary = {
        'type': 'FCNHead', 'in_channels': 16, 'in_index': 0, 'channels': 8, 'num_classes': 3,
        'loss_decode': {'type': 'CrossEntropyLoss', 'loss_weight': 0.4, 'avg_non_ignore': True},
    }  # fmt: skip
    options = {'model.auxiliary_head': auxiliary, 'model.data_preprocessor.size_divisor': 16}
    learner = build_learner_after_step_0(['background', 'a', 'b'], 'joint', options)
    pairs = [
        (torch.randint(256, (*size, 3)).byte(), torch.randint(3, size).byte())
        for size in [(30, 20), (25, 40)]
    ]
    batch = PadCollator(size_divisor=16)(
        [(image.numpy(), labels.numpy()) for image, labels in pairs]
    )
    actual = learner(**learner.data_preprocessor(batch))

    samples = [SegDataSample(gt_sem_seg=PixelData(data=labels[None].long())) for _, labels in pairs]
    packed = {'inputs': [image.permute(2, 0, 1) for image, _ in pairs], 'data_samples': samples}
    expected = learner.model.loss(**learner.model.data_preprocessor(packed, True))
    torch.testing.assert_close(actual['loss_pixel'], expected['decode.loss_ce'])
    torch.testing.assert_close(actual['loss_auxiliary_head'], expected['aux.loss_ce'])


@pytest.mark.parametrize(
    ('base_config', 'changes'),
    [
        (
            'deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py',
            "model['auxiliary_head'] = dict(num_classes=6)\n"
            "method = dict(rc_blocks=dict(modules=['backbone.layer*.conv2', 'decode_head.aspp_modules']))",
        ),
        (
            'pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py',
            "model['auxiliary_head'] = dict(num_classes=6)",
        ),
        (
            'segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py',
            "model['backbone'] = dict(init_cfg=None)\nmethod = dict(rc_blocks=None)",
        ),
    ],
    ids=['deeplabv3plus', 'pspnet', 'segformer'],
)
def test_mmseg_model_trains_two_steps_by_config_alone(shapes_root, tmp_path, base_config, changes):
    (tmp_path / 'mine.py').write_text(f"""
_base_ = ['mmseg::{base_config}', 'mmcsseg::_base_/methods/rcil.py']
scenario = dict(steps='4-1')
model = dict(pretrained=None, data_preprocessor=dict(size=(64, 64)), decode_head=dict(num_classes=6))
{changes}
shapes = dict(type='ShapesDataset', data_root={str(shapes_root)!r})
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dict(
    shapes, data_prefix=dict(img_path='train/images', seg_map_path='train/masks'),
    pipeline=[dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'),
              dict(type='RandomCrop', crop_size=(40, 40)), dict(type='PhotoMetricDistortion'),
              dict(type='PackSegInputs')]))
val_dataloader = dict(num_workers=0, dataset=dict(
    shapes, data_prefix=dict(img_path='val/images', seg_map_path='val/masks'),
    pipeline=[dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'), dict(type='PackSegInputs')]))
train_cfg = dict(max_iters=1)
later_steps = dict(max_iters=1)
scoring = dict(samples=0)
""")
    loss_names = {}

    def record_loss_names(runner, batch):
        loss_names[runner.learner.step] = set(
            runner.learner(**runner.learner.data_preprocessor(batch))
        )

    train_with_callback(record_loss_names, tmp_path / 'mine.py', tmp_path / 'run')
    assert [len(entry['iou']) for entry in load_step_results(tmp_path / 'run')] == [5, 6]
    before, after = (load_weights(tmp_path / f'run/step_{step}.pth') for step in (0, 1))
    MODELS.build(apis.load_config(tmp_path / 'mine.py').model).load_state_dict(after)

    # The auxiliary head trains at step 0 only, so it never learns that old classes are background.
    auxiliary = [
        key for key in before if key.startswith('auxiliary_head') and 'conv_seg' not in key
    ]
    assert ('loss_auxiliary_head' in loss_names[0]) == bool(auxiliary)
    assert loss_names[1] == {'loss_pixel', 'loss_cube'}
    assert all(torch.equal(before[key], after[key]) for key in auxiliary)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'loss_decode': {'type': 'CrossEntropyLoss', 'class_weight': [1.0] * 6}}, 'class_weight'),
        ({'loss_decode': {'type': 'DiceLoss'}}, 'DiceLoss'),
        ({'sampler': {'type': 'OHEMPixelSampler'}}, 'pixel sampler'),
        ({'num_classes': 2, 'out_channels': 1, 'threshold': 0.5}, 'out_channels=1'),
        ({'num_classes': 19}, 'set num_classes=6'),
        ({'type': 'DAHead', 'pam_channels': 8}, 'pam_conv_seg, cam_conv_seg'),
    ],
)
@pytest.mark.parametrize('head', ['decode_head', 'auxiliary_head'])
def test_train_rejects_head_that_cannot_grow(shapes_root, tmp_path, head, options, message):
    config = make_three_step_config(shapes_root)
    config.model[head] = {
        'type': 'FCNHead',
        'in_channels': 32,
        'channels': 8,
        'num_classes': 6,
        **options,
    }
    with pytest.raises(InputError, match=f'model.{head} .*{message}'):
        apis.train(config, tmp_path)


@pytest.mark.parametrize('path', CONFIG_PATHS, ids=str)
def test_builtin_config_builds_model_and_scenario(path):
    config = strip_scopes(apis.load_config(ROOT / path))
    validate_config(config)
    init_default_scope('mmseg')
    if 'scenario' not in config:
        if 'vit' in path.stem:  # One layer of each is enough to see that they fit together.
            config['model']['backbone']['num_layers'] = config['model']['decode_head'][
                'num_blocks'
            ] = 1
        logits = revert_sync_batchnorm(MODELS.build(config['model'])).eval()(
            torch.zeros(1, 3, 64, 64)
        )
        assert logits.shape[1] == len(
            collect_class_metadata([config['test_dataloader']['dataset']])
        )
        return
    scenario = ScenarioData(config).scenario
    if 'r101' in path.stem and path.name != 'rcil_r101_15-1.py':  # Only its width matters here.
        config['model']['backbone']['depth'] = 50
    learner = Learner(
        revert_sync_batchnorm(MODELS.build(config['model'])), scenario, config['method']
    )
    learner.initialize_model()
    learner.begin_step(StepContext(0, dict.fromkeys(scenario.get_seen_classes(0), 1)))
    assert learner.model.decode_head.out_channels == len(scenario.get_seen_classes(0))
    if '-' in path.stem:
        sizes = [len(step.domains or step.classes) for step in scenario.steps]
        assert path.stem.endswith(f'_{sizes[0]}-{sizes[-1]}')
    if path.name == 'rcil_r101_15-1.py':
        assert sum(isinstance(module, RCConv) for module in learner.model.modules()) == 33 + 4
