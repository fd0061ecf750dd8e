"""Reading a COCO file, compared with pycocotools and with a file of a tenth of the size."""

import io
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO

from mmcsseg.datasets import MaskFolder

from .measure import format_row, measure_call

_ANNOTATIONS_PER_IMAGE, _CATEGORY_COUNT, _VERTEX_COUNT, _SIDE = 10, 80, 24, 640


def benchmark_coco_loading() -> Iterator[str]:
    """Time the construction of a dataset: parsing, pairing, and finding the annotated classes."""
    with tempfile.TemporaryDirectory() as directory:
        small, large = (_write_dataset(Path(directory), count) for count in (10_000, 100_000))
        with redirect_stdout(io.StringIO()):
            baseline = measure_call(partial(COCO, large), min_seconds=5)
        timings = [measure_call(partial(_load_dataset, p), min_seconds=5) for p in (small, large)]
    yield format_row(
        'Reading 100,000 COCO annotations (baseline: pycocotools)', baseline, timings[1]
    )
    yield format_row('Reading 100,000 COCO annotations (baseline: 10,000)', *timings)


def _load_dataset(path: Path) -> MaskFolder:
    os.utime(path)  # A modified file is parsed again.
    return MaskFolder(path.with_suffix(''), path)


def _write_dataset(root: Path, annotation_count: int) -> Path:
    """Write a COCO file, and empty image files in the directory of its stem."""
    image_directory, generator = root / str(annotation_count), np.random.default_rng(0)
    image_directory.mkdir()
    images = []
    for index in range(annotation_count // _ANNOTATIONS_PER_IMAGE):
        (image_directory / f'{index}.jpg').touch()
        images.append({'id': index, 'file_name': f'{index}.jpg', 'width': _SIDE, 'height': _SIDE})
    polygons = generator.uniform(0, _SIDE, (annotation_count, 2 * _VERTEX_COUNT)).round(2).tolist()
    annotations = [
        {
            'id': index,
            'image_id': index // _ANNOTATIONS_PER_IMAGE,
            'category_id': 1 + index % _CATEGORY_COUNT,
            'segmentation': [polygon],
            'bbox': polygon[:4],
            'iscrowd': 0,
        }
        for index, polygon in enumerate(polygons)
    ]
    categories = [{'id': key, 'name': f'class {key}'} for key in range(1, _CATEGORY_COUNT + 1)]
    path = image_directory.with_suffix('.json')
    path.write_text(
        json.dumps({'images': images, 'annotations': annotations, 'categories': categories})
    )
    return path
