"""Listing and reading image files, identically for training and prediction."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from ...utils.errors import InputError

MAX_PIXELS = 80_000_000
JPEG_SUFFIXES = ('.jpg', '.jpeg', '.jpe', '.jfif')
SUFFIXES = (*JPEG_SUFFIXES, '.png', '.bmp', '.tif', '.tiff', '.webp', '.gif', '.ppm', '.pgm')
# Pillow would read only the thumbnail of a camera's raw file.
_RAW_SUFFIXES = ('.arw', '.cr2', '.cr3', '.dng', '.nef', '.orf', '.raf', '.rw2')
# A file in one of these formats is skipped if a converted copy with the same stem lies beside it.
_SECONDARY_SUFFIXES = (
    '.avif', '.jp2', '.j2k', '.jpf', '.jpx', '.apng', '.mpo', '.pbm', '.pfm', '.pnm', '.qoi', '.tga',
    '.dcm', '.exr', '.heic', '.heif', '.hif', '.jxl', '.psd', *_RAW_SUFFIXES,
)  # fmt: skip
IMAGE_SUFFIXES = (*SUFFIXES, *_SECONDARY_SUFFIXES)
_TIFF_SIGNATURES = (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+')
# For each value of the orientation tag: whether to transpose, and then which axes to flip.
_ORIENTATIONS = {
    2: (False, (1,)), 3: (False, (0, 1)), 4: (False, (0,)),
    5: (True, ()), 6: (True, (1,)), 7: (True, (0, 1)), 8: (True, (0,)),
}  # fmt: skip


def list_files(
    directory: str | Path, suffixes: Collection[str], excluded: str | Path | None = None
) -> list[Path]:
    """Return the visible files with ``suffixes`` under ``directory``, but not under ``excluded``."""
    skipped = {Path(excluded).resolve()} if excluded else set()
    files = []
    for root, subdirectories, names in os.walk(directory, followlinks=True):
        skipped.add(Path(root).resolve())  # A link may lead back here.
        visible = sorted(filter(_is_visible, subdirectories))
        subdirectories[:] = [name for name in visible if Path(root, name).resolve() not in skipped]
        names = [name for name in names if os.path.splitext(name)[1].lower() in suffixes]
        files += [Path(root, name) for name in sorted(names) if _is_visible(name)]
    return files


def list_images(directory: str | Path, excluded: str | Path | None = None) -> list[Path]:
    """Return the images under ``directory``, without hidden files and the directory ``excluded``."""
    paths = list_files(directory, IMAGE_SUFFIXES, excluded)
    splits = [os.path.splitext(path) for path in paths]
    stems = {stem for stem, suffix in splits if suffix.lower() in SUFFIXES}
    return [
        path
        for path, (stem, suffix) in zip(paths, splits, strict=True)
        if suffix.lower() in SUFFIXES or stem not in stems
    ]


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open an image with Pillow. Any error in reading it becomes an InputError that names ``path``."""
    with _convert_read_errors(path), Image.open(path) as image:
        _check_pixel_count(path, image.width * image.height)
        yield image


def read_pixels(path: str | Path) -> np.ndarray:
    """Decode an image in its own bit depth, and apply its EXIF orientation.

    Args:
        path: A file with one image.

    Returns:
        (H, W) gray or (H, W, 3) RGB samples.
    """
    check_single_frame(path)
    pixels = read_high_depth_tiff(path)
    if pixels is None:
        pixels = _read_with_pillow(path)
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    # Image editors widen 8 bits to 16 by multiplying by 257.
    if pixels.dtype == np.uint16 and not (pixels % 257).any() and np.ptp(pixels):
        return (pixels // 257).astype(np.uint8)
    return pixels


def read_high_depth_tiff(path: str | Path) -> np.ndarray | None:
    """Return the (H, W) or (H, W, C) samples of a signed or 9- to 64-bit TIFF; else None."""
    with _convert_read_errors(path):
        if not _is_tiff(path):
            return None
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            is_gray_or_rgb = page.photometric in (1, 2)
            if page.dtype in (np.uint8, np.bool_) or not is_gray_or_rgb:
                return None
            _check_pixel_count(path, page.imagewidth * page.imagelength * page.imagedepth)
            has_alpha = bool({1, 2} & set(page.extrasamples))
            band_counts = (1, 2, 3, 4) if has_alpha else (1, 3, 4)
            if page.axes not in ('YX', 'YXS', 'SYX') or page.samplesperpixel not in band_counts:
                raise InputError(
                    f'{path} has the shape {page.shape}, which is neither gray nor RGB: save the '
                    "bands to use, or set the config's image loader."
                )
            pixels = page.asarray()
            orientation = page.tags.valueof('Orientation', 1)
    pixels = np.moveaxis(pixels, 0, -1) if page.axes == 'SYX' else pixels
    is_transposed, flipped_axes = _ORIENTATIONS.get(orientation, (False, ()))
    return np.flip(pixels.swapaxes(0, 1) if is_transposed else pixels, flipped_axes)


def read_size(path: str | Path) -> tuple[int, int] | None:
    """Return a JPEG's (width, height) with its EXIF orientation applied; None for other formats."""
    with open_image(path) as image:
        if image.format not in ('JPEG', 'MPO'):
            return None
        width, height = image.size
        is_transposed = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        # The smallest decoding that still finds a damaged file.
        image.draft(None, (1, 1))
        image.load()
    return (height, width) if is_transposed else (width, height)


def convert_to_bgr(pixels: np.ndarray) -> np.ndarray:
    """Convert 8-bit gray or RGB ``pixels`` to the BGR order that mmseg's pipelines expect."""
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR if pixels.ndim == 2 else cv2.COLOR_RGB2BGR)


def check_single_frame(path: str | Path) -> None:
    """Raise an InputError for a multi-page or animated file, whose other frames would be lost."""
    with _convert_read_errors(path):
        if str(path).lower().endswith(JPEG_SUFFIXES):
            return
        if _is_tiff(path):
            with tifffile.TiffFile(path) as file:
                # Overviews and validity masks are not images of their own.
                frame_count = sum(not page.aspage().subfiletype & 0b101 for page in file.pages)
        else:
            with Image.open(path) as image:
                is_animation = image.format in ('AVIF', 'GIF', 'PNG', 'WEBP')
                frame_count = getattr(image, 'n_frames', 1) if is_animation else 1
    if frame_count > 1:
        raise InputError(f'{path} has {frame_count} pages or frames: save each as a separate file.')


def may_have_high_depth(path: str | Path) -> bool:
    """Return False if the header of the image at ``path`` shows that it has 8 bits per sample."""
    with _convert_read_errors(path):
        if _is_tiff(path):
            with tifffile.TiffFile(path) as file:
                return file.pages.first.dtype != np.uint8
        with Image.open(path) as image:
            return image.mode.startswith(('I', 'F')) or _may_have_16_bit_color(image)


def _may_have_16_bit_color(image: Any) -> bool:
    is_16_bit_png = image.format == 'PNG' and ';16' in str(image.tile)
    return image.mode in ('RGB', 'RGBA') and (is_16_bit_png or image.format in ('JPEG2000', 'PPM'))


def _read_with_pillow(path: str | Path) -> np.ndarray:
    with open_image(path) as image:
        if _may_have_16_bit_color(image):  # Pillow would keep only the high byte.
            flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
            pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
            if pixels is not None and pixels.dtype != np.uint8:
                return pixels[..., ::-1]
        ImageOps.exif_transpose(image, in_place=True)
        is_native = image.mode.startswith(('I', 'F')) or image.mode in ('L', 'RGB')
        return np.asarray(image if is_native else image.convert('RGB'))


@contextmanager
def _convert_read_errors(path: str | Path) -> Iterator[None]:
    if str(path).lower().endswith(_RAW_SUFFIXES):
        raise InputError(f"{path} is a camera's raw file: convert it to PNG, JPEG or TIFF.")
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        _check_pixel_count(path, MAX_PIXELS + 1)
    except FileNotFoundError:
        raise InputError(f'{path} is missing.') from None
    except Image.UnidentifiedImageError:
        raise InputError(
            f'{path} cannot be read as an image: it is damaged, or its format is not supported. '
            'Convert it to PNG, JPEG or TIFF.'
        ) from None
    except Exception as error:  # The decoders' errors share no base class.
        raise InputError(f'{path} cannot be read as an image ({error}).') from error


def _check_pixel_count(path: str | Path, pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise InputError(f'{path} has more than {MAX_PIXELS:,} pixels: scale it down or cut it up.')


def _is_tiff(path: str | Path) -> bool:
    with open(path, 'rb') as file:
        return file.read(4) in _TIFF_SIGNATURES


def _is_visible(name: str) -> bool:
    return not name.startswith('.') and name != '__MACOSX'
