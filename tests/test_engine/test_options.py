"""An invalid option raises an InputError with its name and value, before any work starts."""

import math
import re

import pytest
import torch
from helpers import ROOT, add_neck, make_three_step_config, use_token_head
from mmseg.registry import MODELS

from mmcsseg import InputError, apis
from mmcsseg.continual import Part

POSITIVE_INT = (0, -4, 2.5, 'many', True)
NON_NEGATIVE_INT = (-1, 0.5, 'first')
NON_NEGATIVE_FLOAT = (-0.5, 'high', math.nan, math.inf)
POSITIVE_FLOAT = (0, -0.5, 'high', math.nan)
FRACTION = (-0.1, 1.5, 'half')
BOOL = ('no', 2)

INVALID_OPTIONS = {
    'train_dataloader.batch_size': (*POSITIVE_INT, None),
    'train_dataloader.num_workers': NON_NEGATIVE_INT,
    'train_dataloader.prefetch_factor': (0,),
    'train_dataloader.pin_memory': BOOL,
    'train_dataloader.sampler': ('random',),
    'train_dataloader.dataset.pipeline': (3,),
    'train_dataloader.dataset.pipeline.2.size': (0, 'large'),
    'train_dataloader.dataset.pipeline.2.type': ('Crop',),
    'scenario.overlapped': ('no',),
    'val_dataloader.batch_size': (0,),
    'val_dataloader.num_workers': (-1,),
    'val_evaluator.type': ('Accuracy9',),
    'randomness': (7,),
    'randomness.seed': (*NON_NEGATIVE_INT, 2**32),
    'randomness.deterministic': BOOL,
    'train_cfg.max_iters': POSITIVE_INT,
    'train_cfg.max_epochs': (0,),
    'later_steps': (5,),
    'later_steps.max_iters': POSITIVE_INT,
    'later_steps.max_epochs': (0, None),
    'later_steps.min_iters': NON_NEGATIVE_INT,
    'later_steps.lr_mult': NON_NEGATIVE_FLOAT,
    'later_steps.classifier_lr': NON_NEGATIVE_FLOAT,
    'later_steps.optimizer': ('SGD',),
    'later_steps.optimizer.type': ('SDG',),
    'later_steps.param_scheduler': ('poly',),
    'param_scheduler': (3,),
    'param_scheduler.0.power': (-1, 'high'),
    'env_cfg.mp_cfg.mp_start_method': ('thread',),
    'visualizer.type': ('Painter',),
    'default_hooks.visualization.type': ('Painter',),
    'model.backbone.init_cfg': ('imagenet',),
    'model.test_cfg.stride': ((0, 0), 8),
    'param_scheduler.0.type': ('Poly9',),
    'scoring.center_crop': POSITIVE_INT,
    'scoring.samples': NON_NEGATIVE_INT,
    'scoring.tiled': BOOL,
    'scoring.every_step': BOOL,
    'scoring.ignore_future': BOOL,
    'last_step': (*NON_NEGATIVE_INT, 9),
    'start_step': NON_NEGATIVE_INT,
    'val_dataloader': (None, 3),
    'train_cfg': (None,),
    'train_dataloader.dataset': (None,),
    'optim_wrapper.optimizer': (None, 'SGD'),
    'compile': ('yes', 3),
    'load_from': (3,),
    'log_level': ('LOUD',),
    'find_unused_parameters': BOOL,
    'custom_hooks': (3,),
    'auto_scale_lr.base_batch_size': (0,),
    'default_hooks.logger.interval': POSITIVE_INT,
    'default_hooks.checkpoint.interval': (-2, 'often', 0.5),
    'optim_wrapper.type': ('Amp',),
    'optim_wrapper.dtype': ('half9',),
    'optim_wrapper.accumulative_counts': (0, 'two'),
    'optim_wrapper.clip_grad.max_norm': (-1,),
    'optim_wrapper.optimizer.type': ('SDG', None),
    'optim_wrapper.optimizer.lr': NON_NEGATIVE_FLOAT,
    'optim_wrapper.optimizer.momentum': (-1, 'high'),
    'optim_wrapper.optimizer.weight_decay': (-1,),
    'model.test_cfg.mode': ('tiles',),
    'model.data_preprocessor.std': ([0, 0, 0],),
    'method': ('rcil',),
    'method.loss': (3,),
    'adaptation.frozen': (1,),
    'adaptation.alpha': FRACTION,
    'adaptation.iterations': NON_NEGATIVE_INT,
    'adaptation.amp': BOOL,
}
INVALID_PART_ARGUMENTS = {
    'BackgroundInit': {'odds': POSITIVE_FLOAT, 'weights_only': BOOL},
    'ClosedForm': {'ridge': POSITIVE_FLOAT, 'balance': ('even',), 'confidence': FRACTION},
    'FeatureDistillation': {'taps': (1, [], [2]), 'weight': NON_NEGATIVE_FLOAT},
    'FusionBranch': {'weights': (3,)},
    'FusionFit': {
        'alphas': ([], [2], 'all'),
        'point': ('best',),
        'held_out': FRACTION,
        'unannotated': ('some',),
        'cells': (0,),
        'images': (0,),
        'iterations': NON_NEGATIVE_INT,
        'batch_size': (0,),
        'scope': ('some',),
    },
    'ImageMemory': {'per_class': POSITIVE_INT},
    'LocalPOD': {'weight': (-1,), 'last_weight': ('low',)},
    'OrthogonalUpdates': {'share': FRACTION, 'slack': POSITIVE_FLOAT, 'rereads': BOOL},
    'PixelLoss': {'distill_weight': (*NON_NEGATIVE_FLOAT, None), 'unbiased': BOOL},
    'PooledCubeDistillation': {'spatial_weight': NON_NEGATIVE_FLOAT},
    'PrototypeReplay': {'keep_weight': (-1,), 'apart_weight': ('low',), 'strength': (-1,)},
    'PseudoLabels': {'adaptive': BOOL, 'batch_size': (0,)},
    'RCBlocks': {'modules': (3, []), 'first_step': NON_NEGATIVE_INT, 'drop_path': BOOL},
    'SigmoidLoss': {'prior': (0, 1), 'positive_weight': POSITIVE_FLOAT},
    'WeightFusion': {'alpha': (0, *FRACTION), 'freeze_old_rows': BOOL},
}


@pytest.fixture(scope='module')
def config(shapes_root):
    return make_three_step_config(shapes_root)


def assert_rejected(config, options, work_dir, *expected_texts):
    with pytest.raises(InputError) as caught:
        apis.train(config, work_dir, options=options)
    message = str(caught.value)
    assert all(text in message for text in expected_texts), message
    assert '\n' not in message
    assert not list(work_dir.glob('*.pth'))


@pytest.mark.parametrize(
    ('name', 'value'), [(name, v) for name, values in INVALID_OPTIONS.items() for v in values]
)
def test_train_rejects_invalid_option(config, tmp_path, name, value):
    keys = [key for key in name.split('.') if not key.isdigit()]
    assert_rejected(config, {name: value}, tmp_path, *keys, repr(value))


@pytest.mark.parametrize(
    ('type_name', 'key', 'value'),
    [
        (type_name, key, value)
        for type_name, arguments in INVALID_PART_ARGUMENTS.items()
        for key, values in arguments.items()
        for value in values
    ],
)
def test_train_rejects_invalid_part_argument(config, tmp_path, type_name, key, value):
    options = {'method.extra': {'type': type_name, key: value}}
    assert_rejected(config, options, tmp_path, f'.{key} must', f'not {value!r}.')


@pytest.mark.parametrize(
    'section',
    [
        'adaptation',
        'compile',
        'later_steps',
        'method.cube',
        'method.loss',
        'optim_wrapper.optimizer',
        'randomness',
        'scoring',
        'train_cfg',
        'train_dataloader',
        'train_dataloader.dataset.pipeline.2',
    ],
)
def test_train_rejects_unknown_key(config, tmp_path, section):
    assert_rejected(config, {f'{section}.misspelled': 1}, tmp_path, section, "'misspelled'")


@pytest.mark.parametrize(
    ('add_component', 'name', 'value'),
    [
        (use_token_head, 'model.decode_head.num_blocks', 0),
        (use_token_head, 'model.decode_head.token_size', (8, 0)),
        (use_token_head, 'model.decode_head.added_channels', -1),
        (add_neck, 'model.neck.fine_channels', 0),
    ],
)
def test_train_rejects_invalid_model_argument(config, tmp_path, add_component, name, value):
    assert_rejected(add_component(config), {name: value}, tmp_path, name, repr(value))


def test_train_rejects_sliding_window_without_crop_size(config, tmp_path):
    assert_rejected(config, {'model.test_cfg.mode': 'slide'}, tmp_path, 'model.test_cfg.crop_size')


@pytest.mark.parametrize(
    ('name', 'value'),
    [
        ('train_dataloader.batch_size', 0),
        ('scoring.center_crop', -4),
        ('method.loss.unbiased', 'no'),
    ],
)
def test_inspect_rejects_invalid_option(config, name, value):
    with pytest.raises(InputError, match=f'{name} must .*, not {value!r}'):
        apis.inspect(config, options={name: value})


def test_train_does_not_enforce_annotations_of_user_parts(config, tmp_path):
    @MODELS.register_module(force=True)
    class LooselyAnnotatedPart(Part):
        def __init__(self, weight: int = 1):
            super().__init__()

    options = {'method.extra': {'type': 'LooselyAnnotatedPart', 'weight': 0.5}, 'last_step': 0}
    apis.train(config, tmp_path, options=options)
    assert (tmp_path / 'step_0.pth').is_file()


@pytest.mark.parametrize(
    ('source', 'expected'),
    [
        ('size = undefined_name', "NameError: name 'undefined_name'"),
        ('size = 1 / 0', 'ZeroDivisionError'),
        ('size = (', 'SyntaxError'),
        ("size = int('large')", 'ValueError'),
        ("_base_ = 'absent.py'", 'absent.py'),
        ("custom_imports = dict(imports='absent_module')", 'absent_module'),
    ],
)
def test_load_config_reports_exception_in_config_file(tmp_path, source, expected):
    path = tmp_path / 'experiment.py'
    path.write_text(source)
    with pytest.raises(InputError, match=f'experiment.py cannot be read.*{re.escape(expected)}'):
        apis.load_config(path)


@pytest.mark.parametrize('value', [math.nan, math.inf])
def test_commands_reject_non_finite_weights(config, shapes_root, tmp_path, value):
    content = torch.load(ROOT / 'tests/data/format_1/rcil_step_1.pth', weights_only=True)
    content['state_dict']['decode_head.conv_seg.weight'][0, 0] = value
    torch.save(content, path := tmp_path / 'diverged.pth')
    for run_command in (
        lambda: apis.predict(path, [shapes_root / 'val/images'], tmp_path / 'out'),
        lambda: apis.export(path, tmp_path / 'out'),
        lambda: apis.test(config, path, tmp_path / 'run'),
    ):
        with pytest.raises(InputError, match=r'NaN or infinite values in decode_head\.conv_seg'):
            run_command()
