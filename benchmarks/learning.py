"""Accuracy, time and memory of ``mmcsseg learn``, measured through the commands."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mmseg.datasets import PascalVOCDataset
from PIL import Image

CAMVID_CLASSES = 'sky building pole road pavement tree sign fence car pedestrian bicyclist'


@dataclass
class Dataset:
    """Class names by mask value, the flags for fitting and for evaluation, and the training masks."""

    names: list[str]
    train: list[object]
    test: list[object]
    masks: list[Path]

    @classmethod
    def from_voc(cls, root: Path) -> 'Dataset':
        """VOC 2007: fit on trainval, evaluate on test."""
        splits, masks = root / 'ImageSets/Segmentation', root / 'SegmentationClass'
        flags = ['--images', root / 'JPEGImages', '--masks', masks, '--others', 'background']
        stems = (splits / 'trainval.txt').read_text().split()
        names = list(PascalVOCDataset.METAINFO['classes'])
        return cls(
            names,
            flags,
            [*flags, '--split', splits / 'test.txt'],
            [masks / f'{s}.png' for s in stems],
        )

    @classmethod
    def from_camvid(cls, root: Path) -> 'Dataset':
        """CamVid's 11 classes, with no background: fit on train, evaluate on test."""
        flags = ['--ignore', 11, '--others', 'unlabelled']
        train, test = (
            ['--images', root / 'images' / split, '--masks', root / 'labels' / split, *flags]
            for split in ('train', 'test')
        )
        return cls(
            CAMVID_CLASSES.split(), train, test, sorted((root / 'labels/train').glob('*.png'))
        )

    def format_class_flag(self, values: list[int]) -> list[str]:
        """The flag that names these values."""
        return ['--classes', ','.join(f'{value}={self.names[value]}' for value in values)]


def run_command(*arguments: object) -> tuple[float, float]:
    """Run ``mmcsseg``; return its seconds and its peak GiB."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, '-m', 'mmcsseg_cli', *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f'mmcsseg {arguments[0]} failed')
    return time.perf_counter() - start_time, usage.ru_maxrss / 2**20


def run_scenario(
    dataset: Dataset, initial_count: int, seed: int | None, options: list[str], work_dir: Path
) -> None:
    """Learn ``initial_count`` classes and then one per step, from the images that contain them."""
    order = [value for value, name in enumerate(dataset.names) if name != 'background']
    if seed is not None:
        order = np.random.default_rng(seed).permutation(order).tolist()
    values_by_stem = {path.stem: set(np.unique(Image.open(path))) for path in dataset.masks}
    model, split = work_dir / 'model.pth', work_dir / 'split.txt'
    for step, values in enumerate(
        [order[:initial_count], *([value] for value in order[initial_count:])]
    ):
        stems = [stem for stem, present in values_by_stem.items() if present & set(values)]
        split.write_text('\n'.join(stems))
        config_flags = ['--cfg-options', *options] if options else []
        start = ['--from', model] if step else config_flags
        seconds, peak = run_command(
            'learn',
            *dataset.train,
            '--split',
            split,
            *dataset.format_class_flag(values),
            '--out',
            model,
            *start,
        )
        print(f'step {step}: {len(stems)} images, {seconds:.1f} s, {peak:.2f} GiB', flush=True)
    run_command(
        'test', model, *dataset.test, *dataset.format_class_flag(order), '--work-dir', work_dir
    )
    metrics = json.loads((work_dir / f'test_step_{step}.json').read_text())['steps'][0]
    keys = [key for key in ('old', 'new', 'all') if metrics[key] is not None]
    print(', '.join(f'{key} {metrics[key]:.1f}' for key in keys))


def main() -> None:
    """Run the scenario that the command line describes."""
    parser = argparse.ArgumentParser(prog='python -m benchmarks.learning', description=__doc__)
    parser.add_argument('data', choices=['voc', 'camvid'])
    parser.add_argument('root', type=Path)
    parser.add_argument(
        'first', type=int, help='the classes in step 0; all of them for the joint fit'
    )
    parser.add_argument('--shuffle', type=int, metavar='SEED', help='of the class order')
    parser.add_argument('--cfg-options', nargs='+', default=[])
    parser.add_argument(
        '--keep', type=Path, help='a directory in which to keep the model and its metrics'
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_dir = args.keep or Path(temporary_directory)
        work_dir.mkdir(parents=True, exist_ok=True)
        run_scenario(
            getattr(Dataset, f'from_{args.data}')(args.root),
            args.first,
            args.shuffle,
            args.cfg_options,
            work_dir,
        )


if __name__ == '__main__':
    main()
