"""Reading masks: gray, palette, color, 1-bit, 16-bit and floating-point, with or without alpha."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from ...utils.errors import InputError
from .blending import find_flat_pixels
from .file_scan import scan_masks
from .images import check_single_frame, open_image, read_high_depth_tiff
from .label_mapping import COLOR_OFFSET, NAN, TRANSPARENT, LabelMapping, format_code

# A darker palette entry is too dark for a display color, so it is a label value.
_MIN_DISPLAY_GRAY = 64


def read_codes(path: str | Path, mapping: LabelMapping) -> np.ndarray:
    """Return the (H, W) codes of the mask at ``path``, with its EXIF orientation applied.

    ``mapping`` selects between the two interpretations of a palette, 1-bit or 16-bit mask.
    """
    check_single_frame(path)
    if (samples := read_high_depth_tiff(path)) is not None:
        return _convert_numbers(samples, mapping, path)
    with open_image(path) as mask:
        if mask.format in ('JPEG', 'MPO'):
            raise InputError(
                f'The mask {path} is a JPEG, whose compression changes values: export it again as PNG.'
            )
        is_lossy_webp = mask.format == 'WEBP' and b'VP8L' not in Path(path).read_bytes()
        if is_lossy_webp or mask.info.get('compression') in ('jpeg', 'tiff_jpeg'):
            raise InputError(
                f'The mask {path} has lossy compression, which changes values: export it again as PNG.'
            )
        ImageOps.exif_transpose(mask, in_place=True)
        if mask.mode == 'P':
            return _decode_palette(mask, mapping, path)
        pixels = np.asarray(mask)
        if mask.mode == '1':
            indices, grays = pixels.astype(np.uint8), np.array([0, 255], np.uint8)
            return _resolve_indices(indices, grays, mapping, path, 'has one bit per pixel')
        if mask.mode in ('LA', 'RGB', 'RGBA'):
            return _decode_channels(pixels, mapping, path)
    return _convert_numbers(pixels, mapping, path)


def read_values(path: str | Path) -> np.ndarray:
    """Return the (H, W) values that mmseg's ``LoadAnnotations`` reads from the mask at ``path``."""
    check_single_frame(path)
    with open_image(path) as mask:
        if len(mask.getbands()) > 1:
            raise InputError(
                f'The mask {path} is {mask.mode}, but mmseg reads one value per pixel: '
                'save it as a gray or palette PNG.'
            )
        values = np.asarray(mask)
    return values if values.dtype == np.uint8 else values.astype(np.int64)


def _convert_numbers(pixels: np.ndarray, mapping: LabelMapping, path: str | Path) -> np.ndarray:
    if pixels.ndim > 2:
        if pixels.dtype == np.uint8 or np.ptp(pixels[..., :3], axis=2).any():
            raise InputError(f'The mask {path} is neither gray nor 8-bit RGB: save it as PNG.')
        pixels = pixels[..., 0]
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == 'f':
        pixels = np.where(np.abs(pixels) <= np.float64(2**32), pixels, np.float64(NAN))
        if (pixels % 1).any():
            raise InputError(
                f'The mask {path} holds fractions, as after anti-aliasing or interpolation: export '
                'it with integer values.'
            )
    if pixels.min() < 0 or pixels.max() >= 2**16:
        return pixels.astype(np.int64)
    pixels = pixels.astype(np.uint16)
    # Image editors widen 8 bits to 16 by multiplying by 257.
    has_named_value = np.isin(pixels, [code for code in mapping.names if code]).any()
    is_widened = not (pixels % 257).any() and not has_named_value and mapping.ignore != 2**16 - 1
    return pixels // 257 if is_widened else pixels


def count_codes(codes: np.ndarray) -> list[tuple[int, int]]:
    """Return (code, pixel count) for each distinct value of ``codes``."""
    if codes.dtype == np.uint8:
        return [(code, n) for code, n in enumerate(Image.fromarray(codes).histogram()) if n]
    values, counts = np.unique(codes, return_counts=True)
    return list(zip(values.tolist(), counts.tolist(), strict=True))


def convert_codes(codes: np.ndarray, get_label: Callable[[int], int]) -> np.ndarray:
    """Return the uint8 labels of ``codes``; ``get_label`` is called for each distinct code."""
    present = [code for code, _ in count_codes(codes)]
    labels = np.array(list(map(get_label, present)), np.uint8)
    if codes.dtype != np.uint8:
        return labels[np.searchsorted(present, codes)]
    table = np.zeros(256, np.uint8)
    table[present] = labels
    return cv2.LUT(codes, table)


def scan_codes(paths: Sequence[Path], mapping: LabelMapping) -> list[set[int]]:
    """Return the distinct codes of each readable mask in ``paths``. The result is cached."""
    scans = scan_masks(
        [(str(path), str(path)) for path in paths],
        lambda _, path: [code for code, _ in count_codes(read_codes(path, mapping))],
        f'codes {mapping!r}',
    )
    return [set(scan) for scan in scans if not isinstance(scan, InputError)]


def _decode_channels(pixels: np.ndarray, mapping: LabelMapping, path: str | Path) -> np.ndarray:
    has_alpha = pixels.shape[2] in (2, 4)
    colors = pixels[..., :-1] if has_alpha else pixels
    codes = _encode_colors(colors) if colors.shape[2] == 3 else colors[..., 0]
    if not has_alpha or (alpha := pixels[..., -1]).min() == 255:
        return codes
    is_class = mapping.names.get(int(codes[0, 0])) not in (None, mapping.background)
    if np.ptp(alpha) and not np.ptp(codes) and not is_class:
        raise InputError(
            f'The mask {path} is drawn only in its transparency: save that channel as a gray PNG.'
        )
    if not alpha.any() and np.ptp(codes):
        raise InputError(
            f'The mask {path} is fully transparent, but holds several values: remove its alpha '
            'channel, or clear the values.'
        )
    # An anti-aliased edge ends at half of the opacity. A translucent region counts in full.
    is_transparent = (alpha == 0) | ((alpha < alpha.max() / 2) & ~find_flat_pixels(alpha))
    return np.where(is_transparent, TRANSPARENT, codes.astype(np.int32))


def _encode_colors(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors, -1, 0)
    is_gray = (red == green) & (green == blue)
    if is_gray.all():
        return red
    rgb = (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue
    return np.where(is_gray, red, COLOR_OFFSET + rgb)


def _decode_palette(mask: Image.Image, mapping: LabelMapping, path: str | Path) -> np.ndarray:
    mask.apply_transparency()
    indices, palette = np.asarray(mask), np.tile(np.uint8([0, 0, 0, 255]), (256, 1))
    entries = np.reshape(mask.getpalette('RGBA') or [], (-1, 4))
    palette[: len(entries)] = entries
    entry_codes, is_transparent = _encode_colors(palette[:, :3]), palette[:, 3] == 0
    if mapping.color_codes:
        return np.where(is_transparent, TRANSPARENT, entry_codes.astype(np.int32))[indices]
    # The color of a transparent entry is arbitrary, unless it repeats the index.
    entry_codes = np.where(is_transparent & (entry_codes != np.arange(256)), 0, entry_codes)
    # A palette mask's values are its indices, unless an optimizer has turned a gray mask into one.
    if entry_codes.max() >= COLOR_OFFSET:
        return indices
    return _resolve_indices(indices, entry_codes, mapping, path, 'has a palette')


def _resolve_indices(
    indices: np.ndarray, levels: np.ndarray, mapping: LabelMapping, path: str | Path, detail: str
) -> np.ndarray:
    """Return ``indices``, or their gray ``levels`` if those match ``mapping`` better."""
    used = [index for index, _ in count_codes(indices)]
    grays = levels[used].tolist()
    if grays == used:
        return indices
    if any(0 < gray < _MIN_DISPLAY_GRAY for gray in grays):
        return levels[indices]

    def match_codes(codes: list[int]) -> tuple[bool, bool]:
        are_known = all(code == 0 or mapping.get_label(code) is not None for code in codes)
        return are_known, any(code and code in mapping.names for code in codes)

    are_grays_known, has_named_gray = match_codes(grays)
    could_be_grays = are_grays_known and (has_named_gray or not set(grays) <= {0, 255})
    if could_be_grays and match_codes(used) == (True, True):
        raise InputError(
            f'The mask {path} {detail}, and may mean the values '
            f'{", ".join(map(format_code, used))} or the '
            f'grays {", ".join(map(format_code, grays))}: save it as an 8-bit gray PNG.'
        )
    return levels[indices] if match_codes(grays) > match_codes(used) else indices
