"""Guarded replacements for mmseg's writers of masks and drawings, which overwrite any file."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dist import barrier
from mmengine.evaluator import BaseMetric
from mmengine.visualization import LocalVisBackend
from mmseg.registry import METRICS, VISBACKENDS
from PIL import Image

from ..utils.errors import InputError
from ..utils.outputs import check_outputs, write_png
from ..utils.provenance import PLOT, define_png_kind, define_text_kind

_DRAWING_COMMAND = 'test --show-dir'


@METRICS.register_module()
class MaskWriter(BaseMetric):
    """Writes each prediction as a PNG, with the values that mmseg's ``IoUMetric`` writes.

    Args:
        output_dir: The directory for ``<image stem>.png``.
    """

    default_prefix = 'out'

    def __init__(self, output_dir: str | Path) -> None:
        super().__init__()
        self.output_dir = output_dir

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            labels = sample['pred_sem_seg']['data'][0].cpu().numpy()
            mask = (labels + 1 if sample.get('reduce_zero_label') else labels).astype(np.uint8)
            path = _get_mask_path(self.output_dir, sample['img_path'])
            write_png(path, Image.fromarray(mask), 'test')
            self.results.append(str(path))

    def compute_metrics(self, results: list) -> dict:
        return {}


@VISBACKENDS.register_module()
class GuardedVisBackend(LocalVisBackend):
    """mmengine's local backend, for a ``save_dir`` that may hold the user's files.

    Args:
        save_dir: The output directory.
        img_save_dir: The subdirectory for images.
        scalar_save_file: The name of the JSON file for scalars.
        **kwargs: Passed to ``LocalVisBackend``.
    """

    def __init__(
        self,
        save_dir: str,
        img_save_dir: str = 'vis_image',
        scalar_save_file: str = 'scalars.json',
        **kwargs: Any,
    ) -> None:
        super().__init__(save_dir, img_save_dir, scalar_save_file=scalar_save_file, **kwargs)
        self.image_directory = Path(save_dir, img_save_dir)
        drawings = [p for s in ('val', 'test') for p in self.image_directory.glob(f'{s}_*_*.png')]
        outputs = dict.fromkeys(drawings, define_png_kind(_DRAWING_COMMAND))
        outputs[Path(save_dir, scalar_save_file)] = define_text_kind(r'\{.*"step": ')
        check_outputs(outputs, option='--show-dir')

    def add_config(self, config: Config, **kwargs: Any) -> None:
        """Write nothing: the config belongs in the work directory."""

    def add_image(self, name: str, image: np.ndarray, step: int = 0, **kwargs: Any) -> None:
        path = self.image_directory / f'{name}_{step}.png'
        write_png(path, Image.fromarray(image), _DRAWING_COMMAND)


def guard_visualizer(visualizer: dict) -> dict:
    """A visualizer's config, with each local backend that has an explicit ``save_dir`` guarded."""

    def guard_backend(backend: Any) -> Any:
        is_local = isinstance(backend, dict) and _has_type(backend, 'LocalVisBackend')
        if is_local and (visualizer.get('save_dir') or backend.get('save_dir')):
            return {**backend, 'type': GuardedVisBackend}
        return backend

    backends = [guard_backend(backend) for backend in _to_list(visualizer.get('vis_backends'))]
    return {**visualizer, 'vis_backends': backends} if backends else visualizer


def guard_evaluator(evaluator: Any, output_directory: str | Path | None = None) -> list[Any]:
    """An evaluator's config, with a :class:`MaskWriter` in place of each ``IoUMetric.output_dir``.

    Args:
        evaluator: The config of one metric, a list of them, or None.
        output_directory: A further directory to write the masks to.

    Returns:
        The config of each metric.
    """
    metrics, directories = [], [output_directory]
    for metric in _to_list(evaluator):
        if _has_type(metric, 'IoUMetric') and metric.get('output_dir'):
            directories.append(metric['output_dir'])
            if not metric.get('format_only'):
                metrics.append({**metric, 'output_dir': None})
        else:
            metrics.append(metric)
    return metrics + [{'type': 'MaskWriter', 'output_dir': str(d)} for d in directories if d]


def check_evaluator_outputs(
    evaluator: Any, list_samples: Callable[[], Sequence[tuple[str, str | None]]]
) -> None:
    """Check the files that an evaluator's metrics will write.

    Args:
        evaluator: A config from :func:`guard_evaluator`.
        list_samples: Returns the path of each evaluated image and of its mask.
    """
    for metric in _to_list(evaluator):
        directory = metric.get('output_dir')
        if _has_type(metric, 'MaskWriter'):
            samples = list_samples()
            images: dict[Path, str] = {}
            for image, _ in samples:
                other = images.setdefault(path := _get_mask_path(directory, image), image)
                if other != image:
                    raise InputError(f'{image} and {other} would both be written to {path}.')
            inputs = [path for sample in samples for path in sample]
            check_outputs(dict.fromkeys(images, define_png_kind('test')), inputs)
        elif directory and os.path.isdir(directory) and os.listdir(directory):
            # CityscapesMetric, for one, deletes the whole directory when it is done.
            raise InputError(
                f'{metric["type"]} may replace or delete the files in its output_dir, {directory}: '
                'choose an empty directory.'
            )
        elif _has_type(metric, 'Calibration') and metric.get('plot'):
            check_outputs({Path(metric['plot']): PLOT}, option='plot')
    barrier()  # No process writes before all have checked.


def _get_mask_path(directory: str | Path, image_path: str) -> Path:
    return Path(directory, f'{Path(image_path).stem}.png')


def _has_type(config: Mapping[str, Any], type_name: str) -> bool:
    value = config.get('type', '')
    return getattr(value, '__name__', str(value)).rpartition('.')[2] == type_name


def _to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, dict) else list(value or ())
