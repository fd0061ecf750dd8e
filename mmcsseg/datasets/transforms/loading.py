"""The one image loader of ``inspect``, training, evaluation and prediction."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import mmcv
import numpy as np
from mmcv.transforms import BaseTransform, LoadImageFromFile
from mmseg.registry import TRANSFORMS

from ...utils.errors import InputError
from ...utils.validation import convert_errors
from ..io import images, intensity
from ..io.intensity import FULL_16_BIT_RANGE, IntensityRange, IntensityStatistics, measure_intensity

_DEFAULT_LOADER = 'LoadImageFromFile'


class ImageInfo(NamedTuple):
    """An image's (width, height) as it is loaded, and its statistics if it needs an intensity range."""

    size: tuple[int, int]
    intensity: IntensityStatistics | None


class LoadImage(BaseTransform):
    """Load ``img_path`` as a pipeline's image loader specifies.

    mmseg's default loader is replaced: any format, mode and bit depth gives 8-bit BGR with the EXIF
    orientation applied. Its other 8-bit modes, such as ``'grayscale'``, are replaced for images of
    more than 8 bits. Any other loader, such as ``color_type='unchanged'``, runs as it is.

    Args:
        loader: The config of the pipeline's image loader, or the built transform.
        intensity_range: The values that the default loader maps to black and white.
    """

    def __init__(self, loader: Any = None, intensity_range: IntensityRange | None = None) -> None:
        loader = loader.loader if isinstance(loader, LoadImage) else loader or LoadImageFromFile()
        self.loader: Any = TRANSFORMS.build(dict(loader)) if isinstance(loader, Mapping) else loader
        self.intensity_range = intensity_range or FULL_16_BIT_RANGE
        self._reads_first_frame = (
            type(self.loader) is LoadImageFromFile and self.loader.imdecode_backend != 'tifffile'
        )
        self._color_type = self.loader.color_type if self._reads_first_frame else 'unchanged'
        self.is_default = self._color_type == 'color'

    def _replaces_loader(self, path: str | Path) -> bool:
        if self._color_type in ('color', 'unchanged'):
            return self.is_default
        return images.may_have_high_depth(path)  # mmcv would keep only the high byte.

    def transform(self, results: dict) -> dict:
        path = results['img_path']
        if not self._replaces_loader(path):
            with convert_errors(f'{path} cannot be read by {type(self.loader).__name__}'):
                if self._reads_first_frame:
                    images.check_single_frame(path)
                return self.loader({**results, 'img_path': str(path)})
        image = images.read_pixels(path)
        if image.dtype != np.uint8:
            image = intensity.convert_to_8_bits(image, self.intensity_range)
        image = images.convert_to_bgr(image)
        if self._color_type.startswith('grayscale'):
            image = mmcv.bgr2gray(image)
        if self.loader.to_float32:
            image = image.astype(np.float32)
        return {**results, 'img': image, 'img_shape': image.shape[:2], 'ori_shape': image.shape[:2]}

    def inspect_image(self, data_info: Mapping[str, Any]) -> ImageInfo:
        """Check that ``data_info['img_path']`` can be loaded, and return its size and statistics."""
        path = data_info['img_path']
        if not self._replaces_loader(path):
            return ImageInfo(self(dict(data_info))['img'].shape[1::-1], None)
        if str(path).lower().endswith(images.JPEG_SUFFIXES) and (size := images.read_size(path)):
            return ImageInfo(size, None)
        pixels = images.read_pixels(path)
        return ImageInfo(pixels.shape[1::-1], measure_intensity(pixels))

    def measure_intensities(self, paths: Sequence[Path]) -> dict[Path, IntensityStatistics]:
        """Return the statistics of each readable image in ``paths`` that needs an intensity range."""
        statistics = {}
        for path in paths if self._color_type != 'unchanged' else ():
            with suppress(InputError):  # Loading the image raises the error again.
                if images.may_have_high_depth(path):
                    statistics[path] = measure_intensity(images.read_pixels(path))
        return {path: entry for path, entry in statistics.items() if entry}


def get_image_loader(pipeline: Sequence[Any] | None) -> dict[str, Any]:
    """Return the config of the transform with which ``pipeline`` loads an image file."""
    first = next((t for t in pipeline or () if isinstance(t, Mapping) and is_image_loader(t)), None)
    if first is None:
        return {'type': _DEFAULT_LOADER}
    # Deployment configs take arrays. Their arguments are those of the file loader.
    return {**first, 'type': _DEFAULT_LOADER} if 'NDArray' in str(first['type']) else dict(first)


def is_image_loader(transform: Any) -> bool:
    """Return whether a transform, or its config, loads the image."""
    transform_type = transform['type'] if isinstance(transform, Mapping) else type(transform)
    name = str(getattr(transform_type, '__name__', transform_type))
    return name.startswith('Load') and not re.search('Annotation|Label|Mask|Seg', name)


def render_preview(image: np.ndarray) -> np.ndarray:
    """Return 8-bit BGR for display, from a loaded image of any type and number of bands."""
    bands = np.atleast_3d(image)
    bands = bands[..., :3] if bands.shape[2] >= 3 else bands[..., [0, 0, 0]]
    if statistics := measure_intensity(bands):
        intensity_range = intensity.select_intensity_range({'': statistics}) or FULL_16_BIT_RANGE
        return intensity.convert_to_8_bits(bands, intensity_range)
    return np.ascontiguousarray(bands)


def report_pipeline_errors(path: str | Path) -> AbstractContextManager[None]:
    """Raise an InputError that names the image at ``path`` if a transform fails on it."""
    return convert_errors(f'{path} does not pass through the pipeline')
