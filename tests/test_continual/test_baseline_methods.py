"""PLOP, EWF, STAR and ILT: their math, and how parts combine."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    EWF,
    ROOT,
    build_learner_after_step_0,
    compute_value_and_gradient,
    load_step_results,
    load_weights,
    make_directory_spec,
    make_two_step_config,
    run_python,
)

from benchmarks import reference_plop, reference_rcil
from mmcsseg import InputError, apis, ops
from mmcsseg.continual import Batch, Outputs, PassStage, StepContext
from mmcsseg.continual.parts import LocalPOD
from mmcsseg.models import RCConv
from mmcsseg.models.utils.feature_extractor import FeatureExtractor
from mmcsseg.ops import pseudo_labels

CLASSES = ['background', 'a', 'b', 'c']
LOOSE = {'rtol': 1e-5, 'atol': 1e-7}


@pytest.mark.parametrize('case', [0, 1])
def test_local_pod_matches_authors(reference, case):
    data = reference(f'pod_map.{case}')
    actual = compute_value_and_gradient(
        lambda x: ops.local_pod(x, data['teacher']), data['student']
    )
    torch.testing.assert_close(actual, (data['loss'], data['grad']), rtol=1e-9, atol=1e-12)

    data = reference(f'pod_full.{case}')
    student = [data[f'student{i}'].requires_grad_() for i in range(6)]
    part = LocalPOD(weight=float(data['weights'][0]), last_weight=float(data['weights'][1]))
    learner = build_learner_after_step_0(CLASSES, '2-1')
    loss = part.compare(learner, student, [data[f'teacher{i}'] for i in range(6)])['loss_pod']
    expected = [data['loss'], *(data[f'grad{i}'] for i in range(6))]
    actual = [loss, *torch.autograd.grad(loss, student)]
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize('seed', range(12))
def test_local_pod_matches_reference_on_any_shape(seed):
    torch.manual_seed(seed)
    student, teacher = torch.randn(2, *torch.randint(1, 12, (4,))).double()
    actual, expected = (
        compute_value_and_gradient(lambda x, pod=pod: pod(x, teacher), student)
        for pod in (ops.local_pod, reference_plop.local_pod)
    )
    torch.testing.assert_close(actual, expected)
    half = ops.local_pod(100 * student.half(), 100 * teacher.half())
    torch.testing.assert_close(half.double(), 1e4 * expected[0], rtol=2e-2, atol=0)


@pytest.mark.parametrize('case', [0, 1])
def test_pseudo_labels_match_authors(reference, case):
    data = reference(f'pseudo.{case}')
    labels, num_old, size = (
        data['labels'].byte(),
        data['teacher'].shape[1],
        data['labels'].shape[1:],
    )
    prediction, uncertainty = pseudo_labels.predict_with_uncertainty(
        data['teacher'], size, data['logits'].shape[1]
    )
    torch.testing.assert_close(uncertainty, data['uncertainty'], **LOOSE)
    counts = pseudo_labels.compute_uncertainty_histogram(
        prediction, uncertainty, labels == 0, num_old
    )
    assert torch.equal(counts, data['histogram'].long())
    thresholds = pseudo_labels.compute_median_thresholds(counts)
    torch.testing.assert_close(thresholds, data['thresholds_fixed'], **LOOSE)

    new, fraction = pseudo_labels.assign_pseudo_labels(
        labels, labels < num_old, prediction, uncertainty, data['thresholds']
    )
    assert torch.equal(new.long(), data['new_labels'])
    torch.testing.assert_close(fraction.double(), data['factor'].flatten(), **LOOSE)
    targets = ops.PixelTargets(size, num_old, new, fraction.view(-1, 1, 1))
    actual = compute_value_and_gradient(lambda x: ops.pixel_loss(x, targets), data['logits'])
    torch.testing.assert_close(actual, (data['loss'], data['grad']), **LOOSE)


def test_plop_iteration_matches_reference():
    learner = build_learner_after_step_0(CLASSES, '2-1', method='plop_published')
    teacher = copy.deepcopy(learner.model)
    learner.begin_step()
    thresholds = learner.parts['labels'].thresholds = torch.tensor([0.3, 0.2404, 0.001])
    images, labels = torch.randn(2, 3, 32, 48), torch.randint(2, (2, 32, 48)) * 3
    actual = sum(learner.train()(images, labels.byte()).values())
    # The reference divides by ResNet's six taps, and this network has four.
    pod = learner(images, labels.byte())['loss_pod']
    expected = reference_plop.Step(learner.model, teacher, False)(images, labels, thresholds)
    torch.testing.assert_close(actual - pod / 3, expected, rtol=1e-3, atol=1e-5)


def test_feature_extractor_reads_before_activation():
    model = build_learner_after_step_0(CLASSES, '2-1').model
    taps = FeatureExtractor(model, ['backbone:before_activation', 'backbone'])(
        torch.randn(1, 3, 32, 32)
    )[2]
    for before, after in zip(*taps.values(), strict=True):
        assert before.min() < 0 and torch.equal(before.relu(), after)


@pytest.mark.parametrize('seed', range(3))
def test_sigmoid_loss_equals_binary_cross_entropy(seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(2, 4, 5, 7).double(), torch.randint(5, (2, 19, 23))
    labels[labels == 4] = 255

    def compute_reference(x):
        targets = torch.stack([labels == 1, labels == 3], 1).double()
        upsampled = reference_rcil.upsample(x, (19, 23))[:, [1, 3]]
        errors = F.binary_cross_entropy_with_logits(
            upsampled, targets, pos_weight=torch.tensor(4), reduction='none'
        )
        return (errors.sum(1) * (labels != 255)).mean()

    actual = compute_value_and_gradient(
        lambda x: ops.sigmoid_loss(x, labels.byte(), [1, 3], 4), logits
    )
    torch.testing.assert_close(actual, compute_value_and_gradient(compute_reference, logits))


def test_sigmoid_loss_keeps_softmax_predictions():
    learner, images = (
        build_learner_after_step_0(CLASSES, '2-1', method='star'),
        torch.randn(2, 3, 32, 32),
    )
    before = learner.model(images)
    learner.begin_step()
    torch.testing.assert_close(learner.model(images)[:, :3], before - before[:, :1])


def test_prototype_replay_follows_specification():
    learner = build_learner_after_step_0(CLASSES, '2-1', method='star')
    part, features = learner.parts['replay'], torch.rand(1, 32, 6, 6)
    labels = torch.tensor([0] * 20 + [1] * 16).view(1, 6, 6)
    stage = part.stages(learner)[0]
    stage.observe(Batch(None, labels, Outputs(None, {'features': [features]}), None))
    stage.finish()
    vectors = features[0].flatten(1).T[20:]
    direction = F.normalize(F.normalize(vectors).sum(0), dim=0)
    std = (F.normalize(vectors) - direction).square().mean(0).sqrt()
    lengths = torch.stack(torch.std_mean(vectors.norm(dim=1), correction=0)[::-1])
    expected = torch.cat([torch.stack([direction, std]), lengths[:, None]], 1)
    torch.testing.assert_close(part.prototypes, {'a': expected})

    learner.begin_step(StepContext(1, epoch_length=2))
    predictions = F.one_hot(torch.tensor([0] * 10 + [1] * 5 + [2] * 21), 3).T.reshape(1, 3, 6, 6)
    teacher = Outputs(predictions.float(), {'features': [features]})
    stage = part.stages(learner)[0]
    stage.observe(Batch(None, labels * 0, teacher, teacher))
    stage.finish()
    assert part.fakes == {'a': (16 - 5) // 2}
    assert (part.repeats, part.background_cells) == pytest.approx((19.8 / 10 - 0.5, 19.8 + 5))


@pytest.mark.parametrize('method', ['ilt', 'plop', 'star', 'ewf', 'recommended'])
@pytest.mark.parametrize('label', [0, 3, 255])
def test_losses_are_finite_on_single_label_images(method, label):
    learner = build_learner_after_step_0(CLASSES, '2-1', method=method)
    learner.begin_step()
    images, labels = torch.randn(2, 3, 8, 20), torch.full((2, 8, 20), label, dtype=torch.uint8)
    with torch.no_grad():
        for stage in (s for s in learner.stages() if isinstance(s, PassStage)):
            with stage.watching():
                stage.observe(learner.forward_for_statistics(images, labels, stage.early))
            stage.finish()
    learner.prepare_training()
    sum(learner.train()(images, labels).values()).backward()
    assert all(p.grad.isfinite().all() for p in learner.parameters() if p.grad is not None)


@pytest.mark.parametrize('method', ['mib', 'rcil'])
def test_weight_fusion_interpolates_old_tensors_and_merged_kernels(method):
    learner = build_learner_after_step_0(CLASSES, '2-1', EWF, method)

    def copy_state():
        blocks = {n: m for n, m in learner.model.named_modules() if isinstance(m, RCConv)}
        merged = {f'{n}.merged': m.fold().weight.detach() for n, m in blocks.items()}
        return {**copy.deepcopy(learner.model.state_dict()), **merged}

    old = copy_state()
    learner.begin_step()
    old = {**{k: v for k, v in copy_state().items() if 'merged' in k}, **old}
    for key, value in learner.model.state_dict().items():
        if value.is_floating_point() and '.a.' not in key:
            value += torch.rand_like(value)
    trained = copy_state()
    learner.parts['fusion'].after_training(learner)
    fused, alpha = copy_state(), math.sqrt(1 / 4)
    shared = [key for key in old if key in fused and old[key].is_floating_point()]
    assert any('running_var' in key for key in shared)
    assert any('merged' in key for key in shared) == (method == 'rcil')
    for key in shared:
        count = len(old[key])
        mixed = torch.cat([old[key].lerp(trained[key][:count], alpha), trained[key][count:]])
        torch.testing.assert_close(fused[key], mixed)


@pytest.mark.parametrize(
    ('method', 'part', 'message'),
    [
        ('mib', 'PseudoLabels', 'both define the label policy'),
        ('mib', 'ClosedForm', 'both define how the classes are learned'),
        ('star', 'BackgroundInit', 'needs the method to train a softmax'),
        ('closed_form', 'WeightFusion', 'needs the method to train the whole network'),
        ('score_fusion', 'LocalPOD', 'needs the method to train the whole network'),
        ('rcil', 'OrthogonalUpdates', 'both select the trainable weights'),
        ('rcil', 'ImageMemory', 'needs the method to read stored images'),
    ],
)
def test_build_parts_rejects_conflicting_parts(shapes_root, tmp_path, method, part, message):
    with pytest.raises(InputError, match=message):
        apis.train(
            make_two_step_config(shapes_root, {'method.extra': {'type': part}}, method), tmp_path
        )


@pytest.mark.parametrize('method', ['star', 'recommended'])
def test_catch_up_matches_own_step_0(shapes_root, tmp_path, method):
    apis.train(make_two_step_config(shapes_root, {'last_step': 0}, 'finetune'), tmp_path / 'first')
    config = make_two_step_config(shapes_root, method=method)
    apis.train(config, tmp_path / 'own')
    apis.train(
        config, tmp_path / 'shared', options={'load_from': str(tmp_path / 'first/step_0.pth')}
    )
    torch.testing.assert_close(
        *(load_weights(tmp_path / run / 'step_1.pth') for run in ('own', 'shared'))
    )


def test_own_method_page_example_runs(shapes_root, tmp_path):
    page = (ROOT / 'docs/own-method.md').read_text()
    part, config = re.findall(r'```python\n(.*?)```', page, re.DOTALL)
    (tmp_path / 'anchor.py').write_text(part)
    (tmp_path / 'mine.py').write_text(config)
    options = [f'data_root={shapes_root}', 'train_cfg.max_iters=3', 'later_steps.max_iters=3']
    command = re.search(r'```sh\nmmcsseg (.*)', page)[1].split()
    run_python(
        '-m', 'mmcsseg_cli', *command, '--cfg-options', *options, 'log_level=INFO', cwd=tmp_path
    )
    assert len(load_step_results(tmp_path / 'work_dirs/mine')) == 3
    assert re.search(r'loss_anchor \d', next(tmp_path.glob('work_dirs/mine/*/*.log')).read_text())

    dataset = make_directory_spec(shapes_root / 'train', '1=disc', others='background')
    with pytest.raises(InputError, match=r"'Anchor', which is not registered.*--import"):
        apis.learn(dataset, tmp_path / 'next.pth', start=tmp_path / 'work_dirs/mine/step_2.pth')
