"""Adaptation's default settings do not degrade a model, and follow its training size."""

import numpy as np
import pytest
import torch
from helpers import compute_iou, load_masks
from mmseg.apis import init_model

from mmcsseg import apis
from mmcsseg.adaptation import Adaptation, SelfAdaptation
from mmcsseg.adaptation.scales import compute_default_scales, infer_train_size


@pytest.mark.parametrize('is_mmseg_checkpoint', [False, True])
def test_default_levels_lose_at_most_one_point(is_mmseg_checkpoint, request, shapes_root, tmp_path):
    if is_mmseg_checkpoint:
        directory, class_count = request.getfixturevalue('mmseg_checkpoint_dir'), 3
        checkpoint, config = directory / 'model.pth', directory / 'model.py'
    else:
        directory, class_count = request.getfixturevalue('rcil_run')[1], 6
        checkpoint, config = directory / 'step_2.pth', None
    targets, miou = load_masks(shapes_root / 'val/masks'), {}
    is_known = targets < class_count
    for level in ('none', 'san', 'views', 'full', 'fast'):
        apis.predict(
            checkpoint, shapes_root / 'val/images', tmp_path / level, config=config, adapt=level
        )
        masks = load_masks(tmp_path / level)[is_known]
        miou[level] = np.mean(
            [compute_iou(masks, targets[is_known], v) for v in range(class_count)]
        )
    assert miou['none'] > 0.6
    assert min(miou.values()) >= miou['none'] - 0.01, miou


def test_published_preset_keeps_the_papers_values():
    other_defaults = {'alpha': 0.3, 'scales': [1], 'variants': ['plain'], 'mode': 'blend', 'lr': 0}
    assert Adaptation.from_config('published', other_defaults) == Adaptation(
        level='full', alpha=0.1, scales=(0.25, 0.5, 0.75), variants=('plain', 'mirror+grey'),
        threshold=0.7, mode='released', iterations=10, lr=0.05, update_scale=1,
    )  # fmt: skip


@pytest.mark.parametrize(
    ('config', 'expected'),
    [
        ('mmcsseg::demo/rcil.py', 93),
        ('mmcsseg::camvid_mini/finetune_r18_videos.py', 382),
        ('mmcsseg::adaptation/deeplabv1_r50_gta.py', 697),
        ('mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py', 1448),
        ('mmcsseg::_base_/models/deeplabv3_r18.py', None),
    ],
)
def test_infer_train_size_reads_the_training_pipeline(config, expected):
    assert infer_train_size(apis.load_config(config)) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ('image_size', 'train_size', 'expected'),
    [
        ((50, 200), 90, [0.9, 1.125, 1.35]),
        ((50, 200), 400, [1, 1.25, 1.5]),
        ((50, 200), None, [1, 1.25, 1.5]),
        ((50, 200), 10, [0.75, 0.9375, 1.125]),
        ((1024, 2048), None, [0.75, 0.9375, 1.125]),
    ],
)
def test_compute_default_scales_approaches_the_train_size(image_size, train_size, expected):
    scales = compute_default_scales(image_size, Adaptation(train_size=train_size))
    assert scales == pytest.approx(expected)


def test_self_adaptation_takes_the_train_size_from_the_models_config(mmseg_checkpoint_dir):
    model = init_model(str(mmseg_checkpoint_dir / 'model.py'), device='cpu')
    adapter, view_sizes = SelfAdaptation(model, {'level': 'views', 'variants': 'plain'}), []
    adapter.model.backbone.register_forward_pre_hook(lambda _, x: view_sizes.append(x[0].shape[2]))
    adapter(torch.zeros(3, 56, 56))
    # 32-pixel crops of 35% to 60% of the area show a whole image at 46 pixels.
    assert view_sizes == [46, 58, 69]
