import shutil

import numpy as np
import pytest
from helpers import make_three_step_config
from PIL import Image

from mmcsseg import InputError
from mmcsseg.compat import strip_scopes
from mmcsseg.continual import Scenario, parse_scenario
from mmcsseg.datasets import ScenarioData, dataset_index
from mmcsseg.datasets.dataset_wrappers import StepEvalDataset, StepTrainDataset
from mmcsseg.ops import ANY_OLD

NAMES = ['background', 'a', 'b', 'c', 'd']


def load_scenario_data(root, options=None):
    return ScenarioData(strip_scopes(make_three_step_config(root, options)))


def load_mask(item):
    return np.asarray(Image.open(item.source.masks[item.sample_index]))


@pytest.mark.parametrize('seed', range(20))
def test_pattern_adds_every_class_once_in_order(seed):
    rng = np.random.default_rng(seed)
    first, later, steps = rng.integers(1, 8, 3).tolist()
    background = ['background'] if seed % 2 else []
    names = [*background, *(f'c{i}' for i in range(first + later * steps))]
    order = rng.permutation(range(len(background), len(names))).tolist()
    scenario = parse_scenario(names, f'{first}-{later}', order=order)
    assert [len(step.classes) for step in scenario.steps] == [first] + [later] * steps
    assert list(scenario.get_seen_classes(steps)) == background + [names[i] for i in order]
    assert scenario == Scenario.from_dict(scenario.to_dict())


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        ({'steps': '2-3'}, 'does not divide the 4 classes'),
        ({'steps': '2_1'}, "like '15-1'"),
        ({'steps': [[1], ['e']]}, r"steps\[1\] names the class 'e'"),
        ({'steps': [[1], [0]]}, 'a class besides the background'),
        ({'steps': '2-1', 'order': [1, 2, 2, 3]}, 'lists b twice'),
        ({'steps': [[1]], 'order': [1]}, 'not with a list'),
        ({'steps': [{'class': [1]}]}, "has 'class'"),
        ({'steps': '2-1', 'val_split': 20}, 'val_split'),
    ],
)
def test_parse_scenario_names_invalid_option(settings, message):
    with pytest.raises(InputError, match=message):
        parse_scenario(NAMES, **settings)


@pytest.mark.parametrize('seed', range(8))
def test_steps_select_and_relabel_images(shapes_root, seed):
    order = np.random.default_rng(seed).permutation(range(1, 6)).tolist()
    overlapped, has_background = bool(seed % 2), bool(seed // 2 % 2)
    if not has_background:
        order = [0, *order]
    steps = [order[:-2], order[-2:-1], order[-1:]]
    loading = [{'type': 'LoadImageFromFile'}, {'type': 'LoadAnnotations'}]
    data = load_scenario_data(shapes_root, {
        'scenario.steps': steps, 'scenario.overlapped': overlapped,
        'scenario.background': has_background, 'train_dataloader.dataset.pipeline': loading,
    })  # fmt: skip
    masks = {
        path.stem: np.asarray(Image.open(path))
        for path in sorted((shapes_root / 'train/masks').iterdir())
    }
    channels = [0, *order] if has_background else order
    for step, current in enumerate(steps):
        future = [value for later in steps[step + 1 :] for value in later]
        items = data.get_train_samples(step)
        assert [item.image[-8:-4] for item in items] == [
            name for name, mask in masks.items()
            if np.isin(mask, current).any() and (overlapped or not np.isin(mask, future).any())
        ]  # fmt: skip
        dataset = StepTrainDataset(items, data.scenario, step)
        for index, item in enumerate(items):
            expected = np.full((48, 48), 0 if has_background else ANY_OLD)
            for value in current:
                expected[load_mask(item) == value] = channels.index(value)
            np.testing.assert_array_equal(dataset[index, 0][1], expected)

        items = data.get_eval_samples(step)
        for packed, item in zip(
            StepEvalDataset(items, data.scenario, step, data.class_metadata), items, strict=True
        ):
            expected = np.where(
                np.isin(load_mask(item), future), 0 if has_background else 255, load_mask(item)
            )
            np.testing.assert_array_equal(packed['data_samples'].gt_sem_seg.data[0], expected)


def test_held_out_images_are_not_trained_on(shapes_root):
    whole, split = (
        load_scenario_data(shapes_root),
        load_scenario_data(shapes_root, {'scenario.val_split': 0.2}),
    )
    assert len(split.get_train_samples(0)) == int(0.8 * len(whole.get_train_samples(0)))
    trained = {item.image for step in range(3) for item in split.get_train_samples(step)}
    evaluated = {item.image for item in split.get_eval_samples(2)}
    assert not trained & evaluated and len(trained | evaluated) == 30


def test_domains_match_directories_or_file_prefixes(shapes_root, tmp_path):
    for path in (shapes_root / 'train').glob('*/*'):
        name = ['day/', 'dusk_', 'dusk2_'][int(path.stem) % 3] + path.name
        target = tmp_path / 'train' / path.parent.name / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    scenario = {'steps': '1-1', 'domains': ['dusk', 'day', 'dusk2'], 'val_split': 0.2}
    data = load_scenario_data(tmp_path, {'scenario': scenario})
    for step, remainder in enumerate([1, 0, 2]):
        assert [int(item.image[-8:-4]) % 3 for item in data.get_train_samples(step)] == [
            remainder
        ] * 8
        assert len(data.get_eval_samples(step)) == 2 * (step + 1)
        assert data.scenario.get_seen_classes(step) == data.scenario.classes


def test_mask_scan_is_cached_until_file_changes(shapes_root, tmp_path, monkeypatch):
    shutil.copytree(shapes_root, tmp_path, dirs_exist_ok=True)
    before = load_scenario_data(tmp_path).get_train_samples(2)
    read_paths, read_values = [], dataset_index.read_values
    monkeypatch.setattr(
        dataset_index, 'read_values', lambda path: read_paths.append(path) or read_values(path)
    )
    assert len(load_scenario_data(tmp_path).get_train_samples(2)) == len(before) and not read_paths
    changed = before[0].source.masks[before[0].sample_index]
    Image.new('L', (48, 48)).save(changed)
    assert len(load_scenario_data(tmp_path).get_train_samples(2)) == len(
        before
    ) - 1 and read_paths == [changed]
