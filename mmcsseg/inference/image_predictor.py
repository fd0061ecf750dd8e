"""From a file, a PIL image or an array to a mask, for programs and for ``mmcsseg predict``."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import cv2
import numpy as np
import tifffile
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..datasets.io.images import MAX_PIXELS, convert_to_bgr
from ..datasets.transforms.loading import LoadImage, get_image_loader
from ..utils.device import use_device
from ..utils.errors import InputError
from ..utils.validation import convert_errors
from .class_mapping import list_learned_outputs
from .loaded_model import LoadedModel
from .predictor import Predictor

ImageSource: TypeAlias = str | os.PathLike | Image.Image | np.ndarray


class Prediction(NamedTuple):
    """An image as the model's loader returns it, and its mask or probabilities."""

    image: np.ndarray
    output: np.ndarray


class ImagePredictor:
    """A loaded model that predicts masks in the dataset's own values. See ``apis.load_predictor``.

    An image is a path, a PIL image, or an (H, W, 3) RGB or (H, W) gray array. It gives the same
    result as a file with the same samples.

    Attributes:
        checkpoint: The checkpoint that the model is from.
        classes: The class name of each mask value, in ascending order of the values.
        palette: The RGB color of each of ``classes``, in the same order.
    """

    def __init__(self, loaded: LoadedModel, predictor: Predictor) -> None:
        self._loaded, self._predictor = loaded, predictor
        self._loader = LoadImage(get_image_loader(loaded.test_pipeline))
        self.checkpoint = loaded.checkpoint
        meta = self.checkpoint.dataset_meta
        entries = sorted(list_learned_outputs(self.checkpoint), key=lambda entry: entry['value'])
        self.classes: dict[int, str] = {entry['value']: entry['name'] for entry in entries}
        colors = {entry['value']: meta['palette'][entry['output']] for entry in entries}
        self.palette: list[list[int]] = list(colors.values())
        self._values = np.array(
            meta['values'], np.uint8 if max(meta['values']) < 256 else np.uint16
        )
        is_member = self._values[:, None] == list(self.classes)
        self._output_to_class = torch.tensor(is_member, device=predictor.device).float()
        self._is_least_squares = any(key.endswith(':ClosedForm') for key in self.checkpoint.parts)

    def predict(self, image: ImageSource) -> np.ndarray:
        """Return the (H, W) mask values of ``image``: uint8, or uint16 if a value exceeds 255."""
        return self.predict_batch([image])[0]

    def predict_probabilities(self, image: ImageSource) -> np.ndarray:
        """Return the (classes, H, W) float32 probabilities of ``image``, in the order of ``classes``."""
        return self.predict_batch([image], probabilities=True)[0]

    def predict_batch(
        self, images: Iterable[ImageSource], probabilities: bool = False
    ) -> list[np.ndarray]:
        """Return the mask, or the ``probabilities``, of each of ``images``, whose sizes may differ."""
        if isinstance(images, str | os.PathLike | Image.Image) or getattr(images, 'ndim', 4) != 4:
            raise InputError('images must be a list of images or an (N, H, W, 3) array.')
        outputs = []
        for result in self.iterate_predictions(list(images), probabilities):
            if isinstance(result, InputError):
                raise result
            outputs.append(result.output)
        return outputs

    def iterate_predictions(
        self, images: Sequence[ImageSource], probabilities: bool = False
    ) -> Iterator[Prediction | InputError]:
        """Yield each image's prediction, or its error. All ``images`` share one intensity range."""
        with ExitStack() as stack:
            sources = [self._convert_source(image, stack) for image in images]
            paths = [source for source in sources if isinstance(source, Path)]
            loader, mismatches = self._loaded.build_loader(paths) if paths else (self._loader, {})
            for index, (image, source) in enumerate(zip(images, sources, strict=True)):
                name = str(source) if isinstance(image, str | os.PathLike) else f'Image {index}'
                try:
                    if isinstance(source, Path) and source in mismatches:
                        raise mismatches[source]
                    sample = _load_sample(source, loader)
                    yield Prediction(sample['img'], self._run_model(sample, name, probabilities))
                except InputError as error:  # The user does not know a temporary file's path.
                    is_file = isinstance(source, Path)
                    yield InputError(str(error).replace(str(source), name)) if is_file else error

    def _convert_source(self, image: ImageSource, stack: ExitStack) -> Path | np.ndarray:
        """Return 8-bit pixels for the default loader, or else a file, which ``stack`` may delete."""
        if isinstance(image, str | os.PathLike):
            return Path(image)
        pixels = _convert_to_array(image)
        band_count = np.atleast_3d(pixels).shape[2]
        if self._loader.is_default and band_count > 4:
            raise InputError(f'image must have the shape (H, W, 3) or (H, W), not {pixels.shape}.')
        if self._loader.is_default and pixels.dtype == np.uint8:
            return pixels[..., :3] if band_count >= 3 else np.atleast_3d(pixels)[..., 0]
        # Intensity scaling and a config's own loader are defined on files.
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), 'image.tif')
        photometric = 'rgb' if band_count in (3, 4) else 'minisblack'
        tifffile.imwrite(
            path, pixels, photometric=photometric, planarconfig='contig', metadata=None
        )
        return path

    def _run_model(self, sample: dict[str, Any], name: str, probabilities: bool) -> np.ndarray:
        reduce: Callable[[Tensor], Tensor] | None = (
            self._normalize_logits if probabilities else None
        )
        try:
            with use_device(self._predictor.device):
                inputs = self._loaded.prepare(sample)
                output = (
                    self._predictor(inputs, sample['img'].shape[:2], name, reduce).cpu().numpy()
                )
        except (InputError, RuntimeError, cv2.error) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f'{name} does not pass through the model ({cause}).') from error
        return output.transpose(2, 0, 1) if probabilities else self._values.take(output)

    def _normalize_logits(self, logits: Tensor) -> Tensor:
        """Convert (..., outputs) logits to (..., classes) probabilities."""
        # A least-squares fit to one-hot targets estimates the probabilities, not their logarithms.
        weights = logits.clamp_min(1e-9) if self._is_least_squares else logits.softmax(-1)
        weights = weights @ self._output_to_class
        return weights / weights.sum(-1, keepdim=True)


def _convert_to_array(image: object) -> np.ndarray:
    """Return the validated (H, W) or (H, W, C) samples of a PIL image or an array."""
    if isinstance(image, Image.Image):
        with convert_errors('image cannot be decoded'):
            upright: Any = ImageOps.exif_transpose(image)
            is_native = upright.mode.startswith(('I', 'F')) or upright.mode in ('L', 'RGB', 'RGBA')
            image = np.asarray(upright if is_native else upright.convert('RGB'))
    if not isinstance(image, np.ndarray):
        raise InputError(
            f'image must be a path, a PIL image or a NumPy array, not a {type(image).__name__}. '
            'For several images, call predict_batch.'
        )
    if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in 'uif':
        raise InputError(
            f'image must be an (H, W, 3) or (H, W) array of integers or floats, not {image.dtype} '
            f'of the shape {image.shape}.'
        )
    if image.shape[0] * image.shape[1] > MAX_PIXELS:
        raise InputError(f'image has more than {MAX_PIXELS:,} pixels: scale it down or cut it up.')
    return image[..., 0] if image.shape[2:] == (1,) else image


def _load_sample(source: Path | np.ndarray, loader: LoadImage) -> dict[str, Any]:
    if isinstance(source, Path):
        return loader({'img_path': source})
    image = convert_to_bgr(np.ascontiguousarray(source))
    image = image.astype(np.float32) if loader.loader.to_float32 else image
    return {'img': image, 'img_shape': image.shape[:2], 'ori_shape': image.shape[:2]}
