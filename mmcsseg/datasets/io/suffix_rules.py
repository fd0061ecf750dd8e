"""Inference of the suffixes by which the names of images and of their masks differ."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ...utils.errors import InputError
from .images import JPEG_SUFFIXES

# A suffix is made of words with a letter. A number tells images apart, as in tile_1 and tile_2.
_LAST_WORD = re.compile(r'(?<=[^-_. ])[-_. ]+[^-_. ]*[^\W\d_][^-_. ]*$')
_IMAGE_WORD = re.compile(r'[-_. ](image|img|photo|rgb)$', re.IGNORECASE)
_MASK_WORD = re.compile(r'[-_. ](mask|label|annot|gt|seg|ground_?truth)', re.IGNORECASE)


def infer_suffixes(image_stems: Collection[str], masks: dict[Path, str]) -> tuple[str, str]:
    """Return the suffixes whose removal makes the stems of the images and masks equal.

    Args:
        image_stems: The stems of the images.
        masks: The stem of each mask.

    Returns:
        The suffix of the images and that of the masks. Both are empty if no rule is found.

    Raises:
        InputError: If the masks have several suffixes.
    """
    if not set(image_stems).isdisjoint(masks.values()):
        return '', ''
    for _, image_suffix in _split_stem(min(image_stems, default='')):
        if not all(stem.endswith(image_suffix) for stem in image_stems):
            break
        bases = {stem.removesuffix(image_suffix) for stem in image_stems}
        masks_by_suffix = defaultdict(list)
        for path, stem in masks.items():
            suffix = next((suffix for base, suffix in _split_stem(stem) if base in bases), None)
            if suffix is not None:
                masks_by_suffix[suffix].append(path)
        if len(masks_by_suffix) > 1:
            examples = [f'{p[0].name} ({len(p)} files)' for p in masks_by_suffix.values()]
            raise InputError(
                f'The names of the masks follow several patterns, such as {", ".join(examples[:6])}: '
                f'rename them, or select one, as in --mask-suffix={max(masks_by_suffix)}.'
            )
        if masks_by_suffix:
            return image_suffix, next(iter(masks_by_suffix))
    return '', ''


def select_masks(paths: Sequence[Path]) -> list[Path]:
    """Return the masks among ``paths``, the files of a directory that also holds the images."""
    stems = {path.stem for path in paths}
    suffixes = {
        path: dict(list(_split_stem(path.stem))[1:])
        for path in paths
        if path.suffix.lower() not in JPEG_SUFFIXES and not _IMAGE_WORD.search(path.stem)
    }
    candidates = (
        [path for path, by_base in suffixes.items() if not stems.isdisjoint(by_base)],
        [
            path
            for path, by_base in suffixes.items()
            if any(map(_MASK_WORD.match, by_base.values()))
        ],
        list(suffixes),
    )
    # Each image has a mask, so the best partition is the most even one.
    return min(candidates, key=lambda masks: abs(2 * len(masks) - len(paths)))


def _split_stem(stem: str) -> Iterator[tuple[str, str]]:
    """Yield each (base, suffix) of ``stem``, from the empty suffix to the longest."""
    base = stem
    yield base, ''
    while match := _LAST_WORD.search(base):
        base = base[: match.start()]
        yield base, stem[len(base) :]
