"""What ``load_predictor(...).predict`` adds to the model's forward pass."""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from mmcsseg import apis
from mmcsseg.apis.default_configs import build_closed_form_config

from .measure import DEVICE, Timing, format_row, measure_call

SIDE, NUM_CLASSES, REPEAT_COUNT = 512, 21, 15


def benchmark_predictor() -> Iterator[str]:
    """Compare mmseg's forward pass, on a prepared tensor, with a prediction from an RGB array."""
    init_default_scope('mmseg')
    configs = {
        f'DeepLabV3, ResNet-{depth}': apis.load_config(
            f'mmcsseg::_base_/models/deeplabv3_r{depth}.py'
        )
        for depth in (18, 50)
    }
    configs["`learn`'s default model"] = Config(build_closed_form_config(None, None, None))
    for name, config in configs.items():
        yield format_row(f'Predictor, {name}', *_measure_model(config))


@torch.no_grad()
def _measure_model(config: Config) -> list[Timing]:
    config.model.decode_head.num_classes = NUM_CLASSES
    model = revert_sync_batchnorm(MODELS.build(config.model)).to(DEVICE)
    model.eval()
    meta = {'dataset_meta': {'classes': [f'class {index}' for index in range(NUM_CLASSES)]}}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, 'model.pth')
        torch.save({'state_dict': model.state_dict(), 'meta': meta}, path)
        predictor = apis.load_predictor(path, config, DEVICE)
    image = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    resizes = config.get('test_pipeline')
    side = min(resizes[0]['scale']) if resizes else SIDE
    inputs = torch.randn(1, 3, side, side, device=DEVICE)
    functions = (partial(model, inputs), partial(predictor.predict, image))
    # Alternating the two exposes both to the same load. The first round is a warm-up.
    rounds = [
        [measure_call(f, once=True).seconds for f in functions] for _ in range(REPEAT_COUNT + 1)
    ]
    return [Timing(statistics.median(seconds)) for seconds in zip(*rounds[1:], strict=True)]
