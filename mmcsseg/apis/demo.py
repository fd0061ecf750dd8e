"""The demo: RCIL and fine-tuning on synthetic images, with no download."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.apis import inference_model, init_model
from PIL import Image

from ..datasets.io.images import list_images
from ..datasets.shapes import ShapesDataset, write_shapes
from ..engine.runner.work_dir import WorkDir
from ..evaluation.tables import format_terminal_table
from ..utils.config_loading import load_config
from ..utils.device import DeviceSource, use_device
from ..utils.errors import InputError
from ..utils.outputs import check_outputs, write_output, write_png
from ..utils.provenance import FileKind, define_png_kind
from ..visualization.drawing import add_legend, colorize_mask, render_image_grid
from .train import train

_METHODS = {'RCIL': 'rcil', 'fine-tuning': 'finetune'}
_COLUMNS = ('step', 'old', 'new', 'all', 'forgetting')
_SAMPLE_COUNT = 6


def demo(
    work_dir: str | Path = 'work_dirs/demo',
    options: Mapping[str, Any] | None = None,
    *,
    device: DeviceSource = None,
) -> str:
    """Train both methods for three steps, and write ``predictions.png``.

    Args:
        work_dir: The directory for the data, the runs and the image.
        options: Config overrides for both runs, as for ``train``.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The table of results, as text.
    """
    with use_device(device) as device:
        return _run_demo(Path(work_dir).resolve(), options or {}, str(device))


def _run_demo(directory: Path, options: Mapping[str, Any], device: str) -> str:
    grid_path, grid_kind = directory / 'predictions.png', FileKind(_match_grid)
    check_outputs({grid_path: grid_kind}, option='--work-dir')
    for name in _METHODS.values():
        WorkDir(directory / name).check_training_outputs([], resume=True)
    _write_data(directory / 'data')
    images = list_images(directory / 'data/val/images')[:_SAMPLE_COUNT]
    masks = list_images(directory / 'data/val/masks')[:_SAMPLE_COUNT]
    palette = ShapesDataset.METAINFO['palette']
    grid = {
        'image': [Image.open(path).convert('RGB') for path in images],
        'truth': [colorize_mask(np.asarray(Image.open(path)), palette) for path in masks],
    }

    rows, overrides = [], {'data_root': str(directory / 'data'), **options}
    for title, name in _METHODS.items():
        print(f'Training {title} ...', flush=True)
        config = load_config(f'mmcsseg::demo/{name}.py', overrides)
        results = train(config, directory / name, resume=True)
        assert results is not None
        # The second method starts from the first one's step 0.
        overrides.setdefault('load_from', str(directory / name / 'step_0.pth'))
        rows += [[title, *(entry[key] for key in _COLUMNS)] for entry in results.steps]
        model = init_model(config, str(directory / name / 'step_2.pth'), device)
        predictions = (inference_model(model, str(path)).pred_sem_seg.data[0] for path in images)
        grid[title] = [colorize_mask(labels.cpu().numpy(), palette) for labels in predictions]

    write_png(grid_path, _render_grid(grid), 'demo', grid_kind)
    table = format_terminal_table(['method', *_COLUMNS], rows)
    return f'{table}\nmIoU in percent. The final predictions are in {grid_path}'


def _write_data(directory: Path) -> None:
    """Write the generated images and masks that ``directory`` lacks. It may hold no others."""
    with tempfile.TemporaryDirectory() as temp_dir:
        write_shapes(Path(temp_dir, 'train'), count=200, seed=0)
        write_shapes(Path(temp_dir, 'val'), count=60, seed=1)
        sources = {directory / path.relative_to(temp_dir): path for path in list_images(temp_dir)}
        kinds = {path: FileKind(partial(_match_pixels, source)) for path, source in sources.items()}
        check_outputs(kinds, option='--work-dir')
        existing = {path for parent in {p.parent for p in sources} for path in list_images(parent)}
        if others := existing - sources.keys():
            raise InputError(f'{min(others)} is not from mmcsseg demo: choose another --work-dir.')
        for path, source in sources.items():
            if path not in existing or not path.stat().st_size:
                write_output(path, kinds[path], source.read_bytes())


def _match_pixels(expected_path: Path, path: Path) -> bool:
    """Compare two images, with a tolerance for other versions of the JPEG encoder."""
    with Image.open(expected_path) as expected, Image.open(path) as actual:
        difference = np.abs(np.asarray(expected, float) - np.asarray(actual)).mean()
        return bool(difference <= (2 if expected.format == 'JPEG' else 0))


def _render_grid(rows: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    classes, palette = (ShapesDataset.METAINFO[key] for key in ('classes', 'palette'))
    steps = ['', ' (step 0)', ' (step 0)', ' (step 0)', ' (step 1)', ' (step 2)']
    legend = {name + step: color for name, step, color in zip(classes, steps, palette, strict=True)}
    return add_legend(render_image_grid(rows), legend)


def _match_grid(path: Path) -> bool:
    with Image.open(path) as image:
        if 'Software' in image.info:
            return define_png_kind('demo').recognizes(path)
        # 0.3.0 did not sign the grid, whose size follows from its captions.
        blank_row = [Image.new('RGB', (1, 1))] * _SAMPLE_COUNT
        blank = _render_grid(dict.fromkeys(('image', 'truth', *_METHODS), blank_row))
        return image.size == blank.size
