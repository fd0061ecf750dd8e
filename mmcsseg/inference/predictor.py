"""Fast prediction of label maps in bounded memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.structures import SegDataSample
from torch import Tensor

from ..compat import autocast
from ..models.utils.conv_bn_fusion import copy_and_fold
from ..models.utils.dummy_forward import compute_logits
from ..models.utils.memory_format import apply_memory_format

_MAX_CHUNK_ELEMENTS = {'cpu': 2**20, 'gpu': 2**26}
_TILE, _MARGIN = 1024, 128
MAX_UNTILED_PIXELS = 2048 * 1152


class Predictor:
    """Predicts the same labels as mmseg's ``predict``, without allocating full-size logits.

    Args:
        model: An ``EncoderDecoder``. A copy with folded norms is run.
        half_dtype: The autocast dtype, or None for float32.
        tiled: Run inputs of more than 2048 x 1152 pixels as overlapping tiles.
    """

    def __init__(
        self, model: Any, half_dtype: torch.dtype | None = None, tiled: bool = True
    ) -> None:
        self.model = self._copy_model(model)
        self.memory_format = apply_memory_format(self.model)
        self.device = next(model.parameters()).device
        self.half_dtype = half_dtype
        self.tiled = tiled

    def _copy_model(self, model: Any) -> Any:
        return copy_and_fold(model)

    def test_step(self, batch: dict[str, Any]) -> list[Any]:
        """Return the batch's data samples with logits and labels, as a segmentor's does."""
        with disable_cudnn_benchmark(), autocast(self.device, self.half_dtype):
            return self.model.test_step(batch)

    @torch.no_grad()
    def __call__(
        self,
        image: Tensor,
        size: tuple[int, int] | None = None,
        name: Any = None,
        reduce: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Predict one image.

        Args:
            image: (C, h, w), as the test pipeline returns it.
            size: The (H, W) of the result; by default (h, w).
            name: Identifies the image in log messages.
            reduce: Maps (rows, W, outputs) logits to rows of the result, in place of the argmax.

        Returns:
            (H, W) uint8 class indices, or the (H, W, ...) result of ``reduce``.
        """
        height, width = image.shape[1:]
        size = size or (height, width)
        reduce = reduce or _compute_argmax
        if not self.tiled or height * width <= MAX_UNTILED_PIXELS:
            return self._predict_tile(image, size, name, reduce)
        result = torch.empty(0)
        for rows, out_rows, kept_rows in _iterate_tiles(height, size[0]):
            for columns, out_columns, kept_columns in _iterate_tiles(width, size[1]):
                out_size = (out_rows.stop - out_rows.start, out_columns.stop - out_columns.start)
                tile = self._predict_tile(image[:, rows, columns], out_size, name, reduce)
                if not result.numel():
                    result = tile.new_empty((*size, *tile.shape[2:]))
                kept = (kept_rows, kept_columns)
                result[out_rows, out_columns][kept] = tile[kept]
        return result

    def _normalize_image(self, image: Tensor) -> Tensor:
        data = {'inputs': [image], 'data_samples': [SegDataSample()]}
        inputs = self.model.data_preprocessor(data)['inputs']
        return inputs.to(memory_format=self.memory_format)

    def _compute_logits(self, image: Tensor, name: Any = None) -> tuple[Tensor, tuple[int, int]]:
        """Return the logits, and the size of the padded image that they cover."""
        model, inputs = self.model, self._normalize_image(image)
        padded = (inputs.shape[2], inputs.shape[3])
        with disable_cudnn_benchmark(), autocast(self.device, self.half_dtype):
            if (model.test_cfg or {}).get('mode') == 'slide':
                return model.slide_inference(inputs, [{'img_shape': inputs.shape[2:]}]), padded
            return compute_logits(model, inputs), padded

    def _predict_tile(
        self, image: Tensor, size: tuple[int, int], name: Any, reduce: Callable[[Tensor], Tensor]
    ) -> Tensor:
        height, width = image.shape[1:]
        resize = partial(F.interpolate, mode='bilinear', align_corners=self.model.align_corners)
        logits, padded = self._compute_logits(image, name)
        logits = logits[0].float().permute(1, 2, 0)

        # mmseg resizes to the padded input, crops, and resizes again. Vertically, one matrix does all three.
        def resize_width(x: Tensor, padded: int, kept: int, output_length: int) -> Tensor:
            for length, crop in ((padded, kept), (output_length, output_length)):
                if length != x.shape[3]:
                    x = resize(x, (x.shape[2], length))
                x = x[..., :crop]
            return x

        identity = torch.eye(len(logits), device=logits.device)[None, None]
        row_matrix = resize_width(identity, padded[0], height, size[0])[0, 0].T
        flat = logits.flatten(1)
        max_elements = _MAX_CHUNK_ELEMENTS['cpu' if flat.is_cpu else 'gpu']
        row_count = max(1, max_elements // (logits.shape[2] * max(size[1], padded[1])))
        chunks = []
        for row_weights in row_matrix.split(row_count):
            chunk = (row_weights @ flat).view(1, -1, *logits.shape[1:]).permute(0, 3, 1, 2)
            chunk = resize_width(chunk, padded[1], width, size[1])
            chunks.append(reduce(chunk[0].permute(1, 2, 0)))
        return torch.cat(chunks)


def _compute_argmax(logits: Tensor) -> Tensor:
    return logits.max(2).indices.byte()


def _iterate_tiles(length: int, output_length: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield, along one axis, each tile's input slice, its output slice and the part to keep."""
    for start in range(0, length, _TILE):
        end = min(length, start + _TILE)
        edges = (max(0, start - _MARGIN), start, end, min(length, end + _MARGIN))
        low, first, last, high = (round(edge * output_length / length) for edge in edges)
        yield slice(edges[0], edges[3]), slice(low, high), slice(first - low, last - low)


@contextmanager
def disable_cudnn_benchmark() -> Iterator[None]:
    """Disable cuDNN's algorithm search, which would be repeated for every image size."""
    enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = enabled
