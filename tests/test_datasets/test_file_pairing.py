"""Images pair with their masks if one naming rule fits, and each cause of failure gives one error."""

import re
from pathlib import Path

import numpy as np
import pytest
from annotation_writers import save_image
from mmseg.registry import DATASETS

from mmcsseg import InputError, apis

CLASSES = '0=background,1=red'
CITYSCAPES_IMAGE = 'images/ulm/ulm_{}_000019_leftImg8bit.png'
CITYSCAPES_MASK = 'masks/ulm/ulm_{}_000019_gtFine_labelIds.png'


def write_files(root, *patterns, indices=(0, 1, 10)):
    for pattern in patterns:
        for index in indices:
            save_image(np.eye(4, dtype=np.uint8), root / pattern.format(index))


def list_pairs(root, masks='masks', **flags):
    data = apis.Folder(root / 'images', root / masks, CLASSES, **flags)
    assert apis.inspect(data).problems == []
    dataset = DATASETS.build(data.build_dataloader_config()['dataset'])
    return {(Path(sample['img_path']), Path(sample['seg_map_path'])) for sample in dataset}


def format_pairs(root, *patterns):
    return {tuple(root / pattern.format(index) for pattern in patterns) for index in (0, 1, 10)}


@pytest.mark.parametrize(
    'patterns',
    [
        ('images/{}.png', 'masks/{}_mask.png'),
        ('images/{}.jpg', 'masks/{}.jpg.png'),
        ('images/{}_image.png', 'masks/{}_annotation.png'),
        ('images/{}_image.png', 'masks/{}.png'),
        ('images/{}/frame.png', 'masks/{}/frame-gt.png'),
        (CITYSCAPES_IMAGE, CITYSCAPES_MASK),
        ('images/{}.jpg', 'images/{}.png'),
        ('images/{}.png', 'images/{}_road.png'),
        ('images/{}_image.png', 'images/{}.png'),
        ('images/{}_sat.png', 'images/{}_annotation.png'),
    ],
)
def test_pairing_infers_rule(tmp_path, patterns):
    write_files(tmp_path, *patterns)

    assert list_pairs(tmp_path, patterns[1].split('/')[0]) == format_pairs(tmp_path, *patterns)


def test_pairing_needs_mask_suffix_for_several_rules(tmp_path):
    patterns = (CITYSCAPES_IMAGE, CITYSCAPES_MASK)
    write_files(tmp_path, *patterns, CITYSCAPES_MASK.replace('labelIds', 'color'))

    with pytest.raises(InputError, match=r'_color.png \(3 files\).*--mask-suffix=_gtFine_labelIds'):
        list_pairs(tmp_path)
    assert list_pairs(tmp_path, mask_suffix='_labelIds') == format_pairs(tmp_path, *patterns)


@pytest.mark.parametrize(
    ('patterns', 'message'),
    [
        (['masks/mask{}.png'], r'0.png has no mask.*first of 60.*nearest.*mask0.png'),
        (['masks/{}_1.png'], r'0.png has no mask.*first of 60.*nearest.*0_1.png'),
        (['masks/{}.png', 'masks/{}.tif'], r'0.png and .*0.tif have the same stem.*first of 60'),
    ],
)
def test_pairing_reports_cause_once(tmp_path, patterns, message):
    write_files(tmp_path, 'images/{}.png', *patterns, indices=range(60))

    (problem,) = apis.inspect(
        apis.Folder(tmp_path / 'images', tmp_path / 'masks', CLASSES)
    ).problems
    assert re.search(message, problem)


def test_pairing_rejects_directory_without_masks(tmp_path):
    write_files(tmp_path, 'images/{}.png')

    with pytest.raises(InputError, match='set --mask-suffix, or use separate directories'):
        list_pairs(tmp_path, 'images')
