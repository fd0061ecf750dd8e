"""OrthogonalUpdates: its math, and which weights of which models it changes."""

import pytest
import torch
from helpers import (
    add_neck,
    assert_resumes_exactly,
    build_learner_after_step_0,
    load_weights,
    make_directory_spec,
    make_three_step_config,
    make_two_step_config,
    train_with_callback,
    use_token_head,
)

from mmcsseg import InputError, apis
from mmcsseg.checkpoint.format import Checkpoint
from mmcsseg.continual import PassStage

LAYER = 'decode_head.aspp_modules.0.conv'


def use_transformer_backbone(config):
    backbone = {'img_size': 32, 'patch_size': 8, 'embed_dims': 32, 'num_layers': 2, 'num_heads': 2}
    return apis.load_config(config, {
        'model.backbone': {'_delete_': True, 'type': 'VisionTransformer', **backbone},
        'model.decode_head.in_index': -1,
        'optim_wrapper.optimizer': {'_delete_': True, 'type': 'AdamW', 'lr': 1e-3},
    })  # fmt: skip


def build_learner_in_step_1(images, labels):
    options = {'method.updates.background_weight': 1}
    learner = build_learner_after_step_0(['background', 'a', 'b'], '1-1', options, 'recommended')
    learner.begin_step()
    with torch.no_grad():
        for stage in (s for s in learner.stages() if isinstance(s, PassStage) and s.early):
            with stage.watching():
                stage.observe(learner.forward_for_statistics(images, labels, early=True))
            stage.finish()
    learner.prepare_training()
    return learner


@pytest.mark.parametrize(('seed', 'loss_scale'), [(0, 1), (1, 1), (2, 4096)])
@pytest.mark.parametrize('size', [1e-3, 1e3])
def test_gradient_is_projected_scaled_and_clipped(seed, size, loss_scale):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(2, 3, 32, 48, generator=generator)
    learner = build_learner_in_step_1(images, torch.zeros(2, 32, 48, dtype=torch.uint8))
    vectors = learner.model.backbone(images)[-1].detach().movedim(1, -1).flatten(0, 2)
    moments, weight = vectors.T @ vectors, learner.model.get_submodule(LAYER).weight
    raw = size * torch.randn(weight.shape, generator=generator) / weight.numel()
    if loss_scale > 1:
        learner.use_loss_scaler(torch.amp.GradScaler('cpu', loss_scale))
    weight.backward(raw * loss_scale)

    system = torch.eye(32) + moments / (0.03 * moments.trace() / 32)
    expected = torch.linalg.solve(system, raw.flatten(1).T).T * weight.square().sum() / 32 / 0.2
    is_limited = expected.norm() > 0.01 * weight.norm()
    assert is_limited == (size > 1)
    if is_limited:
        expected = expected * 0.01 * weight.norm() / expected.norm()
    assert (weight.grad.flatten(1) / loss_scale - expected).norm() < 1e-3 * expected.norm()


def test_only_last_layers_and_classifier_change(shapes_root, tmp_path):
    apis.train(make_two_step_config(shapes_root, method='recommended'), tmp_path)
    before, after = (load_weights(tmp_path / f'step_{step}.pth') for step in (0, 1))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert {key for key in changed if key.startswith('backbone.')} == {
        f'backbone.layer2.{name}.weight' for name in ('0.downsample.0', '1.conv1', '1.conv2')
    }
    assert {key.split('.', 1)[1] for key in changed if before[key].ndim == 1} == {'conv_seg.bias'}
    assert f'{LAYER}.weight' in changed


@pytest.mark.parametrize('model', [add_neck, use_token_head, use_transformer_backbone])
def test_other_architectures_train_and_resume_exactly(shapes_root, tmp_path, model):
    config = model(
        make_three_step_config(shapes_root, {'default_hooks.checkpoint.interval': 2}, 'recommended')
    )
    if model is use_token_head:
        config.method.replay = None
    assert_resumes_exactly(config, tmp_path)
    before, after = (load_weights(tmp_path / f'whole/step_{step}.pth') for step in (1, 2))
    assert any(not torch.equal(before[k], after[k]) for k in before if k.startswith('backbone.'))


@pytest.mark.parametrize('method', ['recommended', 'mib'])
def test_learn_uses_orthogonal_updates_only_with_stored_covariance(shapes_root, tmp_path, method):
    apis.train(make_two_step_config(shapes_root, {'last_step': 0}, method), tmp_path)
    start, grown = tmp_path / 'step_0.pth', tmp_path / 'grown.pth'
    dataset = make_directory_spec(shapes_root / 'train', '5=new', others='background')
    apis.learn(dataset, grown, start=start, options={'later_steps.max_iters': 2})
    states = [Checkpoint.load(p).parts.get('updates:OrthogonalUpdates') for p in (start, grown)]
    assert [bool(state) for state in states] == [method == 'recommended'] * 2
    if method == 'recommended':
        before, after = (state['_extra_state']['moments'][LAYER].diagonal() for state in states)
        assert (after >= before).all() and after.sum() > before.sum()


def test_later_steps_use_their_own_optimizer(shapes_root, tmp_path):
    options = {
        'optim_wrapper.paramwise_cfg': {
            '_delete_': True,
            'custom_keys': {'backbone': {'lr_mult': 0.1}},
        },
        'later_steps.optimizer': {'type': 'Adam', 'lr': 0.004},
        'later_steps.lr_mult': 0.5,
        'later_steps.classifier_lr': None,
    }
    recorded = {}

    def record_optimizer(runner, batch):
        optimizer = runner.optim_wrapper.optimizer
        learning_rates = {group['initial_lr'] for group in optimizer.param_groups}
        recorded[runner.learner.step] = type(optimizer).__name__, learning_rates

    train_with_callback(
        record_optimizer, make_two_step_config(shapes_root, options, 'mib'), tmp_path
    )
    assert recorded[0][0] != 'Adam' and len(recorded[0][1]) == 2
    assert recorded[1] == ('Adam', {0.002})


@pytest.mark.parametrize('setting', [{'share': 2}, {'slack': 0}, {'background_weight': -1}])
def test_train_rejects_argument_out_of_range(shapes_root, tmp_path, setting):
    with pytest.raises(InputError, match=rf'method\.updates\.{min(setting)} must be'):
        apis.train(
            make_two_step_config(shapes_root, {'method.updates': setting}, 'recommended'), tmp_path
        )
