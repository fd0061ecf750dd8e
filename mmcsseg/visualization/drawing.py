"""Rendering masks, overlays, legends and feature maps as images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

_LINE_HEIGHT = 24
_MAX_OVERLAY_SIDE = 2048
# Matplotlib, which mmseg needs anyway, ships a font with far more glyphs than Pillow's own.
_FONT = Path(matplotlib.get_data_path()) / 'fonts/ttf/DejaVuSans.ttf'


def colorize_mask(labels: np.ndarray, palette: Sequence[Sequence[int]]) -> Image.Image:
    """Return (H, W) ``labels`` as a palette image. Labels beyond the RGB ``palette`` are white."""
    image = Image.fromarray(labels.astype(np.uint8))
    channels = [channel for color in palette for channel in color]
    image.putpalette(channels + [255] * (768 - len(channels)))
    return image


def add_legend(image: Image.Image, colors: Mapping[str, Sequence[int]]) -> Image.Image:
    """Return ``image`` above a legend of ``colors``, the RGB color of each class name."""
    font = ImageFont.truetype(_FONT, 14)
    widths = [_LINE_HEIGHT + round(font.getlength(name)) + 12 for name in colors]
    canvas_width = max([image.width, *widths])
    positions, left, top = [], 6, image.height + 6
    for width in widths:
        if left > 6 and left + width > canvas_width:
            left, top = 6, top + _LINE_HEIGHT
        positions.append((left, top))
        left += width
    canvas = Image.new('RGB', (canvas_width, top + _LINE_HEIGHT), 'white')
    canvas.paste(image)
    draw = ImageDraw.Draw(canvas)
    for (name, color), (left, top) in zip(colors.items(), positions, strict=True):
        draw.rectangle((left, top, left + 16, top + 16), fill=tuple(color), outline='grey')
        draw.text((left + _LINE_HEIGHT - 2, top), name, fill='black', font=font)
    return canvas


def render_image_grid(rows: Mapping[str, Sequence[Image.Image]], side: int = 112) -> Image.Image:
    """Return one row of images per caption in ``rows``, each resized to ``side`` x ``side``."""
    font = ImageFont.truetype(_FONT, 14)
    margin = max(round(font.getlength(caption)) for caption in rows) + 16
    pitch = side + 4
    width = margin + pitch * max(map(len, rows.values()))
    canvas = Image.new('RGB', (width, pitch * len(rows)), 'white')
    draw = ImageDraw.Draw(canvas)
    for row, (caption, images) in enumerate(rows.items()):
        draw.text((6, row * pitch + side // 2), caption, 'black', font, anchor='lm')
        for column, image in enumerate(images):
            canvas.paste(image.resize((side, side)), (margin + column * pitch, row * pitch))
    return canvas


def render_overlay(
    image: np.ndarray, labels: np.ndarray, classes: Sequence[str], palette: Sequence[Sequence[int]],
    background: str | None,
) -> Image.Image:  # fmt: skip
    """Return an image blended with its class colors, above a legend of the classes in it.

    Args:
        image: (H, W, 3) 8-bit BGR pixels.
        labels: (H, W) indices into ``classes`` and ``palette``.
        classes: The class names.
        palette: The RGB color of each class.
        background: The name of the class that stays transparent, if any.
    """
    overlay, mask = Image.fromarray(image[..., ::-1]), colorize_mask(labels, palette)
    if (scale := _MAX_OVERLAY_SIDE / max(overlay.size)) < 1:
        size = (max(1, round(overlay.width * scale)), max(1, round(overlay.height * scale)))
        overlay, mask = overlay.resize(size), mask.resize(size)
    visible = [i for i, count in enumerate(mask.histogram()) if count and classes[i] != background]
    opacity = Image.fromarray(np.isin(np.asarray(mask), visible).astype(np.uint8) * 140)
    overlay.paste(mask.convert('RGB'), mask=opacity)
    return add_legend(overlay, {classes[index]: palette[index] for index in visible})


def render_panels(images: Mapping[str, Image.Image], height: int = 270) -> Image.Image:
    """Return ``images`` side by side below their captions, in the first one's aspect ratio."""
    first, font = next(iter(images.values())), ImageFont.truetype(_FONT, 14)
    width = min(max(height * first.width // first.height, height // 3), 4 * height)
    canvas = Image.new('RGB', ((width + 4) * len(images) - 4, height + _LINE_HEIGHT), 'white')
    for column, (caption, image) in enumerate(images.items()):
        ImageDraw.Draw(canvas).text((column * (width + 4) + 2, 4), caption, 'black', font)
        canvas.paste(image.resize((width, height)), (column * (width + 4), _LINE_HEIGHT))
    return canvas


def render_principal_components(features: Tensor) -> Image.Image:
    """Return the first three principal components of (C, h, w) ``features`` as an RGB image."""
    vectors = features.flatten(1) - features.mean((1, 2))[:, None]
    colors = torch.linalg.eigh(vectors @ vectors.T).eigenvectors[:, -3:].flip(1).T @ vectors
    colors = 0.5 + colors / (4 * colors.std(1, keepdim=True) + 1e-12)
    return _convert_to_image(colors.T.unflatten(0, features.shape[1:]))


def render_heatmap(values: Tensor) -> Image.Image:
    """Return (h, w) ``values`` as a gray image, with their maximum as white."""
    return _convert_to_image(values / values.max().clamp_min(1e-12))


def render_flow(flow: Tensor) -> Image.Image:
    """Return a (2, h, w) ``flow`` as an image, with direction as hue and length as saturation."""
    length, hue = flow.norm(dim=0), torch.atan2(flow[1], flow[0]) / (2 * torch.pi) % 1
    planes = (hue, length / length.max().clamp_min(1e-12), torch.ones_like(hue))
    return Image.merge('HSV', [_convert_to_image(plane) for plane in planes]).convert('RGB')


def _convert_to_image(values: Tensor) -> Image.Image:
    return Image.fromarray((255 * values.clamp(0, 1)).byte().cpu().numpy())
