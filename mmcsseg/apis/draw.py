"""Visualizing the body/edge neck's outputs for one image."""

from pathlib import Path

import torch
from mmseg.structures import SegDataSample
from PIL import Image

from ..datasets.transforms.loading import render_preview
from ..inference.loaded_model import LoadedModel
from ..inference.predictor import MAX_UNTILED_PIXELS
from ..models import BodyEdgeNeck
from ..utils.config_loading import ConfigSource
from ..utils.device import DeviceSource, use_device
from ..utils.errors import InputError
from ..utils.outputs import check_outputs, write_png
from ..utils.provenance import define_png_kind
from ..visualization import drawing


@torch.no_grad()
def draw(
    checkpoint: str | Path,
    image: str | Path,
    out: str | Path,
    config: ConfigSource | None = None,
    device: DeviceSource = None,
) -> Path:
    """Write a PNG of the image, its prediction, and the neck's body, edge and flow.

    Args:
        checkpoint: A model with a ``BodyEdgeNeck``.
        image: The input image.
        out: The PNG file to write.
        config: The model's config, if it was trained by mmseg's own runner.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The path ``out``.
    """
    out = Path(out)
    if out.suffix.lower() != '.png':
        raise InputError(f'--out must be a .png file, not {out}.')
    check_outputs({out: define_png_kind('draw')}, [checkpoint, image, config])
    with use_device(device) as device:
        loaded = LoadedModel.open(checkpoint, config)
        loaded.model.to(device)
        write_png(out, _render_panels(loaded, checkpoint, image), 'draw')
    return out


def _render_panels(loaded: LoadedModel, checkpoint: str | Path, image: str | Path) -> Image.Image:
    model = loaded.model
    if not isinstance(getattr(model, 'neck', None), BodyEdgeNeck):
        raise InputError(f'The model in {checkpoint} has no BodyEdgeNeck to draw.')
    loader, mismatches = loaded.build_loader([Path(image)])
    if mismatches:
        raise mismatches[Path(image)]
    sample = loader({'img_path': image})
    preview = Image.fromarray(render_preview(sample['img'])[..., ::-1])
    pixels = loaded.prepare(sample)
    if pixels[0].numel() > MAX_UNTILED_PIXELS:
        raise InputError(
            f'{image} is too large to draw: scale it down to at most 2048 x 1152 pixels.'
        )
    batch = {'inputs': [pixels], 'data_samples': [SegDataSample()]}
    inputs = model.data_preprocessor(batch)['inputs']
    features = model.extract_feat(inputs)
    logits = model.decode_head.predict(features, [{'img_shape': inputs.shape[2:]}], model.test_cfg)
    if hasattr(model, 'supervision'):
        edge = model.supervision.compute_logits(features)[1][0, 0].sigmoid()
    else:
        edge = features.edge[0].norm(dim=0)
    palette = loaded.checkpoint.dataset_meta['palette']
    panels = {
        'prediction': drawing.colorize_mask(logits[0].argmax(0).cpu().numpy(), palette),
        'body': drawing.render_principal_components(features.body[0]),
        'edge': drawing.render_heatmap(edge),
        'flow': drawing.render_flow(features.flow[0]),
    }
    unpadded = (0, 0, pixels.shape[2], pixels.shape[1])
    panels = {k: v.resize(inputs.shape[:1:-1]).crop(unpadded) for k, v in panels.items()}
    return drawing.render_panels({'image': preview, **panels})
