"""Thumbnails of evaluated images and of each step's predictions, for the report."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..utils.files import compute_digest
from ..utils.outputs import open_output
from ..utils.provenance import THUMBNAIL, THUMBNAIL_SIDE, FileKind
from .drawing import colorize_mask

_NAME_PATTERN = r'[0-9a-f]{12}(\.jpg|(_truth)?_\d+\.png)'


def list_thumbnails(work_dir: Path) -> dict[Path, FileKind]:
    """The files that :func:`save_thumbnail` may replace, and one that it may create."""
    directory = work_dir / 'samples'
    paths = [path for path in directory.glob('*') if re.fullmatch(_NAME_PATTERN, path.name)]
    return dict.fromkeys(paths or [directory / f'{0:012}.jpg'], THUMBNAIL)


def save_thumbnail(
    work_dir: Path, path: str, step: int, image: np.ndarray, target: np.ndarray, prediction: np.ndarray,
    palette: Sequence[Sequence[int]],
) -> dict[str, str]:  # fmt: skip
    """Write thumbnails of an image, its target and its prediction to ``work_dir/samples``.

    Args:
        work_dir: The work directory.
        path: The path of the image, which determines the file names.
        step: The evaluated step.
        image: (H, W, 3) BGR pixels.
        target: (H, W) indices into ``palette``.
        prediction: (H, W) indices into ``palette``.
        palette: The RGB color of each class.

    Returns:
        The image's file name, and the path of each thumbnail relative to ``work_dir``.
    """
    stem = 'samples/' + compute_digest(os.fsencode(os.path.abspath(path)))[:12]
    files = {
        'image': f'{stem}.jpg',
        'truth': f'{stem}_truth_{step}.png',
        'prediction': f'{stem}_{step}.png',
    }
    rgb_image = Image.fromarray(image[..., ::-1].squeeze().astype(np.uint8))
    thumbnails = (rgb_image, colorize_mask(target, palette), colorize_mask(prediction, palette))
    scale = THUMBNAIL_SIDE / max(target.shape)
    size = (max(1, round(target.shape[1] * scale)), max(1, round(target.shape[0] * scale)))
    for name, thumbnail in zip(files.values(), thumbnails, strict=True):
        with open_output(work_dir / name, THUMBNAIL) as file:
            thumbnail.resize(size).save(file, 'PNG' if name.endswith('.png') else 'JPEG')
    return {'name': os.fsencode(os.path.basename(path)).decode(errors='replace'), **files}
