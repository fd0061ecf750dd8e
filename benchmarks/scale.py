"""A typical workload against one 10 times as large. A ratio of 0.1 means linear scaling."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from mmcsseg import apis

from .measure import Timing, format_row, measure_call


def _write_dataset(root: Path, image_count: int, class_count: int) -> None:
    """Write 32x32 images of four regions each. From index 1,000 on, the files are hard links."""
    generator = np.random.default_rng(0)
    for directory in ('images', 'masks'):
        (root / directory).mkdir(parents=True)
    for index in range(image_count):
        paths = [root / f'images/{index}.jpg', root / f'masks/{index}.png']
        if index >= 1000:
            for path in paths:
                os.link(path.with_stem(str(index % 1000)), path)
            continue
        values = np.array(
            [[0, 1 + index % class_count], generator.integers(class_count + 1, size=2)], np.uint8
        )
        mask = values.repeat(16, 0).repeat(16, 1)
        Image.fromarray(np.dstack([mask * 7, mask * 31, mask])).save(paths[0])
        Image.fromarray(mask).save(paths[1])


def _build_options(root: Path, class_count: int, steps: str) -> dict:
    dataset = {
        'type': 'BaseSegDataset',
        'data_root': str(root),
        'data_prefix': {'img_path': 'images', 'seg_map_path': 'masks'},
        'metainfo': {'classes': ['background', *(f'class {n}' for n in range(class_count))]},
    }
    return {
        'train_dataloader.dataset': dataset,
        'val_dataloader.dataset': {**dataset, 'indices': 50},
        'model.decode_head.num_classes': class_count + 1,
        'scenario.steps': steps,
        'train_cfg.max_iters': 3,
        'later_steps.max_iters': 3,
        'log_level': 'ERROR',
    }


def _measure_workload(image_count: int, class_count: int, steps: str, train: bool) -> Timing:
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, XDG_CACHE_HOME=name):
        root = Path(name)
        _write_dataset(root, image_count, class_count)
        config = apis.load_config('mmcsseg::demo/rcil.py', _build_options(root, class_count, steps))
        function = (
            partial(apis.train, config, root / 'run') if train else partial(apis.inspect, config)
        )
        return measure_call(function, once=True)


def benchmark_mask_scan() -> Iterator[str]:
    """Scan masks with an empty cache."""
    scans = (_measure_workload(image_count, 20, '15-1', False) for image_count in (10_000, 100_000))
    yield format_row('Scanning 100,000 masks (baseline: 10,000)', *scans)


def benchmark_many_steps() -> Iterator[str]:
    """A whole run of a toy model."""
    _measure_workload(
        150, 3, '2-1', True
    )  # The first run of a process includes torch's initialization.
    runs = (_measure_workload(600, *size, True) for size in ((15, '11-1'), (150, '100-1')))
    yield format_row('150 classes in 51 steps (baseline: 15 in 5)', *runs)
