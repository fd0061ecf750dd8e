"""The neck and the StructToken head in whole runs: mmseg's plain ones, and continual ones."""

import numpy as np
import pytest
import torch
from helpers import (
    add_neck,
    assert_resumes_exactly,
    load_masks,
    load_step_results,
    make_directory_spec,
    make_three_step_config,
    train_with_callback,
    use_token_head,
)
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model
from PIL import Image

from mmcsseg import InputError, apis, ops
from mmcsseg_cli import main

PARTS = {'neck': add_neck, 'tokens': use_token_head}
MODEL_OVERRIDES = {
    'neck': """dict(
        type='BodyEdgeEncoderDecoder',
        neck=dict(type='BodyEdgeNeck', in_channels=2048, low_channels=256))""",
    'tokens': """dict(decode_head=dict(
        _delete_=True, type='StructTokenHead', in_channels=2048, channels=16, num_classes=19,
        token_size=(8, 8)))""",
}


@pytest.mark.parametrize('part', PARTS)
def test_component_trains_with_mmengine_runner_and_mmseg_config(shapes_root, tmp_path, part):
    (tmp_path / 'mine.py').write_text(
        "_base_ = 'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py'\n"
        f"custom_imports = dict(imports='mmcsseg')\nmodel = {MODEL_OVERRIDES[part]}\n"
    )
    config, demo_config = (
        apis.load_config(tmp_path / 'mine.py'),
        make_three_step_config(shapes_root),
    )
    config.update(
        {key: demo_config[key] for key in ('train_dataloader', 'val_dataloader', 'test_dataloader')}
    )
    config.train_dataloader.dataset.pipeline[2] = {'type': 'RandomCrop', 'crop_size': 40}
    uniform = {
        '_delete_': True,
        'type': 'UniformClassDataset',
        'dataset': config.train_dataloader.dataset,
    }
    config.train_dataloader.update(num_workers=1, persistent_workers=False)
    for loader in (config.val_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.indices = 1
        loader.dataset.pipeline.insert(1, {'type': 'Resize', 'scale': (64, 64)})
    narrow = {'model.backbone.base_channels': 4, 'model.decode_head.in_channels': 128}
    if part == 'neck':
        narrow |= {'model.neck.in_channels': 128, 'model.neck.low_channels': 16}
    config = apis.load_config(config, {
        **narrow, 'model.auxiliary_head.in_channels': 64, 'model.pretrained': None,
        'model.data_preprocessor.size': (64, 64), 'work_dir': str(tmp_path), 'log_level': 'WARNING',
        'model.decode_head.num_classes': 6, 'model.auxiliary_head.num_classes': 6,
        'train_dataloader.dataset': uniform, 'train_dataloader.sampler': {'type': 'UniformClassSampler'},
        'train_cfg.max_iters': 2, 'val_evaluator': [{'type': 'IoUMetric'}, {'type': 'BoundaryFScore'}],
    })  # fmt: skip
    runner = Runner.from_cfg(config)
    runner.train()
    optimizer_state = runner.optim_wrapper.optimizer.state
    assert all(
        optimizer_state[p]['momentum_buffer'].isfinite().all() for p in runner.model.parameters()
    )
    assert {'mIoU', 'boundary_f_3px'} <= runner.val().keys()
    assert part != 'neck' or 'train/loss_body' in runner.message_hub.log_scalars

    config.dump(tmp_path / 'flat.py')
    image, flags = shapes_root / 'val/images/0000.jpg', ['--config', str(tmp_path / 'flat.py')]
    checkpoint, output_directory = str(tmp_path / 'iter_2.pth'), str(tmp_path / 'out')
    assert main(['predict', checkpoint, str(image), '--out', output_directory, *flags]) == 0
    assert load_masks(tmp_path / 'out').shape == (1, 48, 48)


@pytest.fixture(scope='module', params=PARTS)
def trained_run(request, shapes_root, tmp_path_factory):
    """RCIL in two steps and a shuffled order: (config, work directory)."""
    options = {
        'scenario': {'steps': '4-1', 'order': [4, 2, 5, 1, 3]},
        'train_cfg.max_iters': 250,
        'later_steps.max_iters': 100,
        'optim_wrapper.optimizer.lr': 0.02,
    }
    if request.param == 'neck':
        options['method.rc_blocks.modules'] = ['backbone.layer*.conv2', 'neck']
    config = PARTS[request.param](make_three_step_config(shapes_root, options))
    work_dir = tmp_path_factory.mktemp('run')
    apis.train(config, work_dir)
    return config, work_dir


def test_train_learns_new_class_and_retains_old_classes(trained_run):
    first, second = load_step_results(trained_run[1])
    assert first['all'] > 50 and second['old'] > 0.85 * first['all'] and second['new'] > 30


@pytest.mark.onnx
def test_predict_and_onnx_match_mmseg_inference(trained_run, shapes_root, tmp_path):
    checkpoint, image = trained_run[1] / 'step_1.pth', tmp_path / 'wide.png'
    Image.open(shapes_root / 'val/images/0002.jpg').resize((77, 50)).save(image)
    model = init_model(trained_run[1] / 'config.py', str(checkpoint), 'cpu')
    expected = inference_model(model, str(image))
    apis.predict(checkpoint, image, tmp_path / 'out')
    assert (load_masks(tmp_path / 'out') == expected.pred_sem_seg.data.numpy()).mean() > 0.995
    assert 3 in load_masks(tmp_path / 'out')

    assert 'ONNX alone' in apis.export(checkpoint, tmp_path).notes[-1]
    session = pytest.importorskip('onnxruntime').InferenceSession(tmp_path / 'model.onnx')
    for size in ((77, 50), (30, 31)):
        Image.open(image).resize(size).save(image)
        pixels = np.float32(Image.open(image)).transpose(2, 0, 1)[None]
        logits = torch.tensor(session.run(['logits'], {'image': pixels})[0][0])
        torch.testing.assert_close(
            logits, inference_model(model, str(image)).seg_logits.data, rtol=1e-3, atol=1e-3
        )


def test_predict_excludes_future_classes(trained_run, shapes_root, tmp_path):
    apis.predict(trained_run[1] / 'step_0.pth', shapes_root / 'val/images', tmp_path)
    assert set(np.unique(load_masks(tmp_path))) == {0, 1, 2, 4, 5}
    assert 'triangle' not in (tmp_path / 'classes.json').read_text()


def test_checkpoint_reproduces_metrics_and_learns_from_directory(
    trained_run, shapes_root, tmp_path
):
    config, work_dir = trained_run
    assert (
        apis.test(config, work_dir / 'step_1.pth', tmp_path)['iou']
        == load_step_results(work_dir)[1]['iou']
    )
    new = make_directory_spec(shapes_root / 'train', '3=triangle', others='background')
    values = apis.learn(
        new,
        tmp_path / 'new.pth',
        start=work_dir / 'step_0.pth',
        options={'later_steps.max_iters': 2},
    )
    assert values['triangle'] == 3
    assert not apis.predict(
        tmp_path / 'new.pth', shapes_root / 'val/images', tmp_path / 'out'
    ).failures


@pytest.mark.parametrize('part', PARTS)
def test_resume_inside_later_step_is_exact(shapes_root, tmp_path, part):
    options = {'default_hooks.checkpoint.interval': 2, 'val_dataloader.dataset.indices': 2}
    config = PARTS[part](make_three_step_config(shapes_root, options))
    assert_resumes_exactly(config, tmp_path)
    restart = {'load_from': tmp_path / 'whole/step_2.pth', 'start_step': 0, 'scenario.steps': '4-1'}
    assert len(apis.train(config, tmp_path / 'again', options=restart, amp=True).steps) == 2


@pytest.mark.parametrize('variant', ['cse', 'sse', 'pwe'])
def test_step_transition_preserves_token_head_logits_and_adds_distillation(
    shapes_root, tmp_path, variant
):
    checked = []

    def check_logits(runner, batch):
        learner = runner.learner
        if learner.step and not runner.iter:
            data = learner.eval().data_preprocessor(batch)
            old, new = learner.teacher(data['images']), learner.model(data['images'])
            torch.testing.assert_close(new[:, :-1], old, rtol=1e-5, atol=1e-4)
            checked.append(set(learner.train()(**data)))

    options = {
        'train_cfg.max_iters': 2,
        'later_steps.max_iters': 1,
        'val_dataloader.dataset.indices': 1,
    }
    config = use_token_head(make_three_step_config(shapes_root, options), variant)
    train_with_callback(check_logits, config, tmp_path)
    assert checked == [{'loss_pixel', 'loss_cube'}] * 2


@pytest.mark.parametrize('background', ['background', None])
def test_neck_losses_receive_step_labels(shapes_root, tmp_path, background):
    inputs_by_step = {}

    def register_hook(runner, batch):
        def record_inputs(module, inputs):
            inputs_by_step[runner.learner.step] = (
                inputs[1].shape[1],
                inputs[0].num_old,
                set(inputs[0].labels.unique().tolist()),
            )

        runner.learner.model.supervision.loss.register_forward_pre_hook(record_inputs)

    options = {'scenario.background': background, 'scenario.steps': '4-1' if background else '5-1'}
    train_with_callback(
        register_hook, add_neck(make_three_step_config(shapes_root, options)), tmp_path
    )
    assert inputs_by_step[1] == (6, 5, {5, ops.ANY_OLD})


def test_draw_renders_neck_panels(trained_run, shapes_root, tmp_path):
    config, work_dir = trained_run
    image, out = shapes_root / 'val/images/0001.jpg', tmp_path / 'neck.png'
    if 'neck' not in config.model:
        with pytest.raises(InputError, match='has no BodyEdgeNeck'):
            apis.draw(work_dir / 'step_1.pth', image, out)
        return
    for _ in range(2):
        assert main(['draw', str(work_dir / 'step_1.pth'), str(image), '--out', str(out)]) == 0
    panels = np.array_split(np.array(Image.open(out))[30:], 5, axis=1)
    assert all(panel[:, 4:-4].std((0, 1)).min() > 5 for panel in panels)
    Image.open(image).save(out)
    with pytest.raises(InputError, match='not from mmcsseg draw'):
        apis.draw(work_dir / 'step_1.pth', image, out)
