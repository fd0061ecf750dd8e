"""A segmentor and its test-time preprocessing as one ONNX graph, for images of any size."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import is_normalizing, swaps_channels
from ..models.utils.conv_bn_fusion import copy_and_fold
from ..ops import UNSEEN_LOGIT
from ..utils.errors import InputError
from .dynamic_shapes import enable_dynamic_shapes, round_up
from .sliding_window import run_sliding_window

_MIN_TRACE_SIDE = 224
_TOLERANCE = 2e-3


class OnnxExportWrapper(nn.Module):
    """Maps (1, 3, H, W) RGB pixels, 0 to 255, to (1, N, H, W) logits and (1, H, W) mask values.

    Args:
        model: An ``EncoderDecoder``, which is copied.
        transforms: The configs of the test pipeline's resizing transforms.
        values: The mask value of each output.
    """

    values: Tensor

    def __init__(self, model: Any, transforms: Sequence[dict], values: Sequence[int]) -> None:
        super().__init__()
        self.model: Any = copy_and_fold(model)
        enable_dynamic_shapes(self.model)
        self.resizes = list(transforms)
        self.register_buffer('values', torch.tensor(values))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        preprocessor = self.model.data_preprocessor
        resize = partial(F.interpolate, mode='bilinear', align_corners=self.model.align_corners)
        x = image
        for transform in self.resizes:
            x = F.interpolate(x, _compute_resized_shape(transform, *x.shape[2:]), mode='bilinear')
        if not swaps_channels(preprocessor):  # The model takes the BGR order that mmseg loads.
            x = x.flip(1)
        if is_normalizing(preprocessor):
            x = (x - preprocessor.mean) / preprocessor.std
        height, width = x.shape[2:]
        if padding := preprocessor.test_cfg:
            min_size, divisor = padding.get('size') or (1, 1), padding.get('size_divisor') or 1
            rows = round_up(torch.sym_max(height, min_size[0]), divisor)
            columns = round_up(torch.sym_max(width, min_size[1]), divisor)
            x = F.pad(x, (0, columns - width, 0, rows - height), value=preprocessor.pad_val)
        if (windows := self.model.test_cfg or {}).get('mode') == 'slide':
            logits = run_sliding_window(self.model, x, windows['crop_size'], windows['stride'])
        else:
            logits = resize(self.model(x), x.shape[2:])
        logits = resize(logits[:, :, :height, :width], image.shape[2:])
        return logits, self.values[logits.argmax(1)]


def require_onnx(purpose: str) -> None:
    """Raise ``InputError``, naming ``purpose``, if a dependency of ONNX export is missing."""
    missing = []
    for name in ('onnx', 'onnxscript', 'onnxruntime'):
        try:
            importlib.import_module(name)
        except ImportError:
            missing.append(name)
    if missing:
        raise InputError(
            f'{purpose} needs {" and ".join(missing)}, which cannot be imported: run '
            f'`pip install {" ".join(missing)}`, under a Python version that onnxruntime supports.'
        )
    if not hasattr(getattr(torch.export, 'Dim', None), 'DYNAMIC'):
        raise InputError(f'{purpose} needs torch 2.6 or later, not {torch.__version__}.')


def build_onnx(wrapper: OnnxExportWrapper) -> tuple[bytes, float]:
    """Export ``wrapper`` and verify the graph on other input sizes. Call :func:`require_onnx` first.

    Returns:
        The serialized model, and its largest error relative to torch's logits.
    """
    import onnxruntime

    def create_image(size: tuple[int, int]) -> Tensor:
        coarse = torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(0))
        return F.interpolate(coarse * 255, size, mode='bilinear')

    dynamic = torch.export.Dim.DYNAMIC
    trace_size, *check_sizes = _select_trace_sizes(wrapper.model.test_cfg or {})
    try:
        program = torch.onnx.export(
            wrapper.eval(), (create_image(trace_size),), input_names=['image'],
            output_names=['logits', 'mask'], dynamic_shapes=({2: dynamic, 3: dynamic},),
            dynamo=True, verbose=False,
        )  # fmt: skip
        assert program is not None
        content = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=['CPUExecutionProvider'])
        images = [create_image(size) for size in check_sizes]
        outputs = [session.run(['logits'], {'image': image.numpy()})[0] for image in images]
    except Exception as error:  # The exporter's and the runtime's errors share no base class.
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f'This model cannot be exported for images of any size: {cause}'
        ) from error
    max_error = 0.0
    for image, logits in zip(images, outputs, strict=True):
        with torch.no_grad():
            expected = wrapper(image)[0]
        learned = expected > UNSEEN_LOGIT / 2
        errors = (torch.from_numpy(logits) - expected)[learned].abs()
        max_error = max(max_error, float(errors.max() / expected[learned].abs().max()))
    if not max_error <= _TOLERANCE:
        raise InputError(
            f"The ONNX model's logits differ from torch's by {max_error:.1e}, so it was not written."
        )
    return content, max_error


def _select_trace_sizes(test_cfg: dict) -> list[tuple[int, int]]:
    """Return one size to trace and two to check. All span several windows; one is short and wide."""
    if test_cfg.get('mode') != 'slide':
        return [(240, 352), (288, 224), (227, 371)]
    side = max(_MIN_TRACE_SIDE, *test_cfg['crop_size'])
    short_side = max(_MIN_TRACE_SIDE, side // 2) + 3
    return [(side + 16, side * 3 // 2), (side * 5 // 4, side), (short_side, short_side * 9 // 2)]


def _compute_resized_shape(transform: dict, height: int, width: int) -> tuple[Any, Any]:
    """Return the output size of an mmseg resizing transform, using integer arithmetic only."""
    if transform['type'] == 'ResizeToMultiple':
        divisor = transform.get('size_divisor', 32)
        return round_up(height, divisor), round_up(width, divisor)
    if transform['type'] != 'Resize' or not transform.get('scale'):
        raise InputError(f'ONNX export cannot express the test transform {transform}.')
    scale = transform['scale']
    scale = (scale, scale) if isinstance(scale, int) else scale
    if not transform.get('keep_ratio'):
        return scale[1], scale[0]
    long, short = torch.sym_max(height, width), torch.sym_min(height, width)

    def resize_side(side: int) -> Any:
        by_long = (2 * side * max(scale) + long) // (2 * long)
        return torch.sym_min(by_long, (2 * side * min(scale) + short) // (2 * short))

    return resize_side(height), resize_side(width)
