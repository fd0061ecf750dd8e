"""Synthetic images of colored shapes, for the demo and for tests."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS
from PIL import Image, ImageDraw

# The corner count and the mean color of each shape.
_SHAPES = {
    'disc': (24, (225, 70, 60)),
    'square': (4, (60, 180, 85)),
    'triangle': (3, (60, 105, 230)),
    'pentagon': (5, (240, 205, 50)),
    'hexagon': (6, (190, 80, 215)),
}


@DATASETS.register_module()
class ShapesDataset(BaseSegDataset):
    """The images and masks that :func:`write_shapes` writes.

    It takes the arguments of mmseg's ``BaseSegDataset``.
    """

    METAINFO: ClassVar[dict[str, Any]] = {
        'classes': ('background', *_SHAPES),
        'palette': [[35, 35, 35], *(list(color) for _, color in _SHAPES.values())],
    }


def write_shapes(directory: Path, count: int, seed: int, size: int = 96) -> None:
    """Write ``images/*.jpg`` and ``masks/*.png`` with one to three shapes each.

    Args:
        directory: The output directory.
        count: The number of images.
        seed: The random seed.
        size: The side of each image, in pixels.
    """
    rng = np.random.default_rng(seed)
    for name in ('images', 'masks'):
        (directory / name).mkdir(parents=True, exist_ok=True)
    shapes = list(_SHAPES.values())
    for index in range(count):
        background = rng.integers(70, 170, (5, 5, 1)) + rng.integers(-20, 20, (5, 5, 3))
        image = Image.fromarray(background.astype(np.uint8)).resize((size, size))
        mask = Image.new('L', (size, size))
        # The topmost shape cycles through the classes, so that any five images contain them all.
        for shape_index in [*rng.integers(len(shapes), size=rng.integers(3)), index % len(shapes)]:
            corner_count, color = shapes[shape_index]
            center, radius = rng.uniform(0.18, 0.82, 2) * size, rng.uniform(0.15, 0.25) * size
            polygon = ((*center.tolist(), radius), corner_count, rng.uniform(0, 360))
            fill = np.clip(color + rng.integers(-25, 25, 3), 0, 255)
            ImageDraw.Draw(image).regular_polygon(*polygon, fill=tuple(fill.tolist()))
            ImageDraw.Draw(mask).regular_polygon(*polygon, fill=int(shape_index) + 1)
        noisy = np.clip(np.asarray(image) + rng.normal(0, 8, (size, size, 3)), 0, 255)
        image = Image.fromarray(noisy.astype(np.uint8))
        image.save(directory / 'images' / f'{index:04}.jpg', quality=92)
        mask.save(directory / 'masks' / f'{index:04}.png')
