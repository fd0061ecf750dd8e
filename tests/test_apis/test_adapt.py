"""``adapt`` and the driving datasets, on synthetic directory trees."""

import json
import shutil

import cv2
import numpy as np
import pytest
from helpers import load_step_results
from mmengine.registry import init_default_scope
from mmseg.registry import DATASETS
from PIL import Image

from mmcsseg import InputError, apis
from mmcsseg.adaptation import domain_evaluator
from mmcsseg_cli import main

# The ids of road, terrain, car and something that Cityscapes lacks; and the files of an image.
DATASET_LAYOUTS = {
    'gta': ((7, 22, 26, 9), 'gta/images/train/{}.png', 'gta/labels/train/{}.png'),
    'synthia': ((3, 16, 8, 22), 'synthia/RGB/{}.png', 'synthia/GT/LABELS/{}.png'),
    'wilddash': ((38, 22, 35, 36), 'wilddash/images/{}.jpg', 'wilddash/labels/{}.png'),
    'bdd': ((0, 9, 13, 255), 'bdd100k/images/10k/val/{}.jpg', 'bdd100k/labels/sem_seg/masks/val/{}.png'),
    'idd': (
        (0, 9, 13, 19), 'idd/leftImg8bit/val/3/{}_leftImg8bit.png',
        'idd/gtFine/val/3/{}_gtFine_labelcsTrainIds.png',
    ),
    'mapillary': (
        (41, 29, 55, 1), 'mapillary/validation/images/{}.jpg', 'mapillary/validation/v1.2/labels/{}.png',
    ),
    'cityscapes': (
        (0, 9, 13, 255), 'cityscapes/leftImg8bit/val/ulm/{}_leftImg8bit.png',
        'cityscapes/gtFine/val/ulm/{}_gtFine_labelTrainIds.png',
    ),
}  # fmt: skip
SMALL_OPTIONS = {
    'model.backbone': {'depth': 18, 'base_channels': 4, 'init_cfg': None, 'multi_grid': None},
    'model.decode_head': {'in_channels': 32, 'channels': 32},
    'train_cfg.max_epochs': 1,
    'train_dataloader': {'num_workers': 0, 'batch_size': 2},
    'val_dataloader.num_workers': 0,
    'log_level': 'WARNING',
}


@pytest.fixture(scope='module')
def driving_root(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp('roads'), np.random.default_rng(0)
    for name, (ids, *patterns) in DATASET_LAYOUTS.items():
        for index in range(3):
            image, mask = (root / pattern.format(index) for pattern in patterns)
            image.parent.mkdir(parents=True, exist_ok=True)
            mask.parent.mkdir(parents=True, exist_ok=True)
            width = 44 if (name, index) == ('gta', 2) else 40
            Image.fromarray(generator.integers(256, size=(24, width, 3), dtype=np.uint8)).save(
                image
            )
            values = np.tile(np.repeat(ids, 10), (24, 1)).astype(np.uint8)
            if name == 'synthia':
                cv2.imwrite(
                    str(mask), np.dstack([values * 0, values + 1, values]).astype(np.uint16)
                )
            else:
                mask_image = Image.fromarray(values)
                if name in ('gta', 'mapillary'):
                    mask_image.putpalette(
                        generator.integers(256, size=768, dtype=np.uint8).tobytes()
                    )
                mask_image.save(mask)
    return root


def load_source_config(source, driving_root):
    path = f'mmcsseg::adaptation/deeplabv1_r50_{source}.py'
    config = apis.load_config(path, {'data_root': driving_root, **SMALL_OPTIONS})
    config.train_dataloader.dataset.pipeline[2].size = 32
    return config


@pytest.mark.parametrize('name', [name for name in DATASET_LAYOUTS if name != 'cityscapes'])
def test_driving_dataset_maps_ids_to_cityscapes_classes(driving_root, name):
    init_default_scope('mmseg')
    config = load_source_config('synthia' if name == 'synthia' else 'gta', driving_root)
    dataset_config = config.domains.get(name) or {
        **config.train_dataloader.dataset,
        'pipeline': config.test_pipeline,
    }
    dataset = DATASETS.build(dataset_config)
    labels = dataset[0]['data_samples'].gt_sem_seg.data[0, 0, ::10].tolist()
    assert labels == ([0, 255, 12, 255] if name == 'synthia' else [0, 9, 13, 255])
    assert len(dataset) == (2 if name == 'gta' else 3)


@pytest.mark.parametrize('source', ['gta', 'synthia'])
def test_adapt_tunes_evaluates_and_caches(driving_root, tmp_path, source, capsys, monkeypatch):
    config = load_source_config(source, driving_root)
    apis.train(config, tmp_path)
    assert ('terrain' in load_step_results(tmp_path)[0]['iou']) == (source == 'gta')
    config.protocol.search = {'alpha': [0, 1], 'lr': [0.001]}
    config.adaptation = {'iterations': 1, 'scales': [0.5]}
    config.dump(tmp_path / 'mine.py')
    command = ['adapt', tmp_path / 'mine.py', tmp_path / 'step_0.pth', '--work-dir', tmp_path]
    assert main(list(map(str, command))) == 0
    result = json.loads((tmp_path / 'adaptation.json').read_text())
    assert list(result['scores']) == ['cityscapes', 'bdd', 'idd', 'mapillary']
    assert result['chosen']['alpha'] == max(result['trials'][:2], key=lambda trial: trial[2])[1]
    assert capsys.readouterr().out.count('| SaN + views') == 4
    assert Image.open(tmp_path / 'adaptation.png').width > 1000

    monkeypatch.delattr(domain_evaluator, 'Evaluator')  # Every result must come from the cache.
    cached = apis.adapt(config, tmp_path / 'step_0.pth', tmp_path, targets=['idd'])
    assert cached.scores == {'idd': result['scores']['idd']}


def test_adapt_rejects_tuning_on_target(rcil_run, shapes_root, tmp_path):
    config, work_dir = rcil_run
    shutil.copytree(shapes_root / 'val', tmp_path / 'val')
    val = config.val_dataloader.dataset
    options = {'domains': {'val': val, 'copy': {**val, 'data_root': str(tmp_path), 'indices': 1}}}
    for tune_on, message in (
        ('val', 'val is a target'),
        ('copy', 'shares 1 images'),
        ('x', "lack 'x'"),
    ):
        with pytest.raises(InputError, match=message):
            apis.adapt(
                config,
                work_dir / 'step_2.pth',
                tmp_path,
                tune_on=tune_on,
                targets=['val'],
                options=options,
            )
