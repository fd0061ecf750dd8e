"""Adapting the paper's ResNet-50 to one image."""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from mmcsseg import apis
from mmcsseg.adaptation import SelfAdaptation
from mmcsseg.compat import autocast, get_amp_dtype
from mmcsseg.models import use_san

from .iteration import initialize_statistics
from .measure import (
    DEVICE,
    ON_GPU,
    compute_relative_difference,
    format_dtype,
    format_row,
    measure_call,
)
from .reference_adaptation import Procedure

SIZE = (1024, 2048) if ON_GPU else (256, 384)


def _build_model() -> Any:
    init_default_scope('mmseg')
    torch.manual_seed(0)
    config = apis.load_config('mmcsseg::adaptation/deeplabv1_r50_gta.py')
    model = revert_sync_batchnorm(MODELS.build(config.model)).to(DEVICE)
    initialize_statistics(model)
    model.eval()
    return model


def _create_image(size: tuple[int, int]) -> torch.Tensor:
    coarse = F.interpolate(torch.randn(1, 3, 6, 12, device=DEVICE), size, mode='bilinear')
    return coarse + 0.3 * torch.randn_like(coarse)


def benchmark_self_adaptation() -> Iterator[str]:
    """The published settings and the fast preset, each against the reference implementation."""
    model, image = _build_model(), _create_image(SIZE)
    for half in dict.fromkeys([None, get_amp_dtype(DEVICE)]):
        size = f'{SIZE[0]}x{SIZE[1]}, {format_dtype(half)}'
        results: dict[str, torch.Tensor] = {}

        def measure_and_record(name: str, function: Any, results: dict = results) -> Any:
            return measure_call(lambda: results.update({name: function(image)}))

        with tempfile.TemporaryDirectory() as directory:
            baseline = measure_and_record(
                'reference', Procedure(model, Path(directory) / 'model.pth', half)
            )
        published, fast = (
            measure_and_record(
                level, SelfAdaptation(model, {'level': level, 'amp': bool(half)}).adapt
            )
            for level in ('published', 'fast')
        )
        actual = F.interpolate(results['published'], SIZE, mode='bilinear', align_corners=True)
        # Ten large updates amplify rounding errors. The tests compare the two in float64.
        difference = compute_relative_difference([results['reference']], [actual], 0.5)
        yield format_row(f'Self-adaptation, ResNet-50, {size}', baseline, published, difference)
        yield format_row('The same, `fast` (another result)', baseline, fast)


@torch.no_grad()
def benchmark_san() -> Iterator[str]:
    """Time one forward pass with SaN against one with BatchNorm."""
    base_model = _build_model().to(memory_format=torch.channels_last)
    san = use_san(copy.deepcopy(base_model))
    for size in (SIZE, (65, 97)):
        image = _create_image(size).contiguous(memory_format=torch.channels_last)
        for half in dict.fromkeys([None, get_amp_dtype(DEVICE)]):
            with autocast(DEVICE, half):
                timings = [measure_call(partial(model, image)) for model in (base_model, san)]
            name = f'SaN beside BatchNorm, {size[0]}x{size[1]}, {format_dtype(half)}'
            yield format_row(name, *timings)
