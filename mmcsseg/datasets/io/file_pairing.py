"""Pairing the files in an image directory with their masks or annotations."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ...utils.errors import InputError
from .images import IMAGE_SUFFIXES, SUFFIXES, list_images
from .suffix_rules import infer_suffixes, select_masks
from .text_files import read_lines

Entry = TypeVar('Entry', bound=Hashable)

_MAX_NEAR_MATCH_CANDIDATES = 5000


@dataclass(frozen=True)
class DatasetFiles:
    """The values of ``--images``, ``--masks``, ``--split`` and ``--mask-suffix``."""

    images: Path
    masks: Path
    split: Path | None = None
    mask_suffix: str | None = None

    @classmethod
    def from_options(
        cls,
        images: str | Path,
        masks: str | Path,
        split: str | Path | None,
        mask_suffix: str | None,
    ) -> 'DatasetFiles':
        """Convert the arguments of ``MaskFolder`` to paths."""
        return cls(Path(images), Path(masks), Path(split) if split else None, mask_suffix)

    @property
    def share_directory(self) -> bool:
        """Whether the masks are in the directory of the images."""
        return self.images.resolve() == self.masks.resolve()

    def check_directories(self) -> None:
        """Raise an InputError if ``images`` or ``masks`` does not exist."""
        if not self.images.is_dir():
            raise InputError(f'The directory {self.images} does not exist: correct --images.')
        if not self.masks.exists():
            raise InputError(f'{self.masks} does not exist: correct --masks.')

    def get_mask_key(self, path: Path) -> str:
        """Return the key of the file ``path`` under ``masks``."""
        return _get_relative_key(path, self.masks)

    def filter_masks(self, paths: Iterable[Path]) -> list[Path]:
        """Return the ``paths`` whose stem or name ends with ``mask_suffix``."""
        suffix = self.mask_suffix or ''
        return [path for path in paths if path.stem.endswith(suffix) or path.name.endswith(suffix)]


@dataclass
class Pairing:
    """The mask or annotation file of each image, one error per cause, and remarks for the log."""

    pairs: dict[Path, Path]
    problems: list[InputError]
    notes: list[str] = field(default_factory=list)


@dataclass
class Matches(Generic[Entry]):
    """The result of matching images with entries: masks, annotation files or COCO image ids.

    Attributes:
        entries: The entry of each selected image that has exactly one.
        unused: A description of each entry that belongs to no image, by entry.
        ambiguous: The selected images whose stem does not identify one entry.
        problems: The error messages.
    """

    entries: dict[Path, Entry] = field(default_factory=dict)
    unused: dict[Entry, str] = field(default_factory=dict)
    ambiguous: set[Path] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)


def pair_files(files: DatasetFiles) -> Pairing:
    """Pair each selected image with one mask file."""
    files.check_directories()
    masks, image_paths = list_images(files.masks, excluded=files.images), None
    if files.share_directory:
        paths = masks
        masks = files.filter_masks(paths) if files.mask_suffix else select_masks(paths)
        image_paths = sorted(set(paths).difference(masks))
        if paths and not (masks and image_paths):
            raise InputError(
                f'--images and --masks are both {files.images}, but the names do not show which '
                'files are masks: set --mask-suffix, or use separate directories.'
            )
    images = ImageIndex(files, image_paths)
    return images.require_matches(images.match_masks(masks))


def convert_to_key(name: str) -> str:
    """Return the key of an image path from any system: with slashes, and without its extension."""
    # macOS spells accented letters in file names with combining marks.
    key = unicodedata.normalize('NFC', name.replace('\\', '/')).removeprefix('./')
    return key.rpartition('.')[0] if key.lower().endswith(IMAGE_SUFFIXES) else key


class ImageIndex:
    """The images of ``files``, or the given ``paths``, and those that the split file selects.

    Attributes:
        keys: The key of each image: its path relative to the directory, without the extension.
        selected: The images to use, sorted by stem.
    """

    def __init__(self, files: DatasetFiles, paths: Sequence[Path] | None = None) -> None:
        files.check_directories()
        self.files = files
        paths = list_images(files.images, excluded=files.masks) if paths is None else paths
        self.keys = {path: _get_relative_key(path, files.images) for path in paths}
        self._index = _KeyIndex(self.keys)
        self._problems: list[str] = []
        selected = self._read_split(files.split) if files.split else set(paths)
        if not selected and not self._problems:
            if files.split:
                raise InputError(f'The split file {files.split} is empty: list one image per line.')
            raise InputError(f'{files.images} has no images; those read are {", ".join(SUFFIXES)}.')
        self.selected = sorted(selected, key=lambda p: (_get_stem(self.keys[p]), self.keys[p], p))

    def find_paths(self, key: str) -> list[Path]:
        """Return the images that match ``key`` best."""
        return self._index.find_entries(key)

    def match_masks(self, paths: Sequence[Path]) -> Matches[Path]:
        """Match the mask files ``paths``, whose stems may differ from the images' by a suffix."""
        keys = {path: self.files.get_mask_key(path) for path in self.files.filter_masks(paths)}
        image_suffix, mask_suffix = infer_suffixes(
            list(map(_get_stem, self.keys.values())), {p: _get_stem(k) for p, k in keys.items()}
        )
        keys = {
            path: key.removesuffix(mask_suffix) + image_suffix
            for path, key in keys.items()
            if key.endswith(mask_suffix)
        }
        matches = self.match_keys(keys)
        matches.unused |= {path: str(path) for path in paths if path not in keys}
        return matches

    def match_keys(
        self, keys: Mapping[Entry, str], describe: Callable[[Entry], str] = str
    ) -> Matches[Entry]:
        """Match entries by stem. Directories matter only if a stem is not unique.

        Args:
            keys: The key of each entry.
            describe: Names an entry in error messages.
        """
        index, root = _KeyIndex(keys), convert_to_key(f'{self.files.images.absolute()}/')
        candidates: dict[Path, list[Entry]] = {}
        scores: dict[Path, float] = {}
        claims: dict[Entry, list[Path]] = defaultdict(list)
        for image, key in self.keys.items():
            scores[image], candidates[image] = index.find_best_match(key, root)
            if len(candidates[image]) == 1:
                claims[candidates[image][0]].append(image)
        # An entry belongs to the images that match it best.
        for images in claims.values():
            best_score = max(map(scores.__getitem__, images))
            images[:] = [image for image in images if scores[image] == best_score]

        matches, duplicates = Matches[Entry](), {}
        for image in self.selected:
            entries = candidates[image]
            owners = claims[entries[0]] if len(entries) == 1 else []
            if owners == [image]:
                matches.entries[image] = entries[0]
            elif image in owners:
                duplicates[image] = f'{owners[0]} and {owners[1]}'
            elif len(entries) > 1 and not all(entry in claims for entry in entries):
                duplicates[image] = f'{describe(entries[0])} and {describe(entries[1])}'
        matches.ambiguous = set(duplicates)
        matches.problems = _describe_duplicates(duplicates.values())
        matches.unused = {entry: describe(entry) for entry in keys if entry not in claims}
        return matches

    def require_matches(self, matches: Matches[Path]) -> Pairing:
        """Return the pairing in which an image without a mask is an error."""
        problems = self._problems + matches.problems
        if unmatched := self._find_unmatched(matches):
            problems.append(
                f'The image {unmatched[0]} has no mask in {self.files.masks}'
                f'{_format_remainder(unmatched)}{_describe_near_matches(unmatched[0], matches)}: '
                'add or rename the masks, or list the images to use in a --split file.'
            )
        pairs = {path: matches.entries[path] for path in self.selected if path in matches.entries}
        return Pairing(pairs, list(map(InputError, problems)))

    def skip_unmatched(self, matches: Matches, pairs: dict[Path, Path]) -> Pairing:
        """Return the pairing of ``pairs``, in which an image needs no annotations.

        Images without annotations next to annotations without an image mean that the names differ.
        """
        problems, notes = self._problems + matches.problems, []
        unmatched, unused = self._find_unmatched(matches), list(matches.unused.values())
        if unmatched:
            message = (
                f'The image {unmatched[0]} has no annotations in {self.files.masks}'
                f'{_format_remainder(unmatched)}'
            )
            if not pairs or (unused and not self.files.split):
                problems.append(
                    f'{message}{_describe_near_matches(unmatched[0], matches)}: correct the names, '
                    'or list the images to use in a --split file.'
                )
            else:
                notes.append(f'{message}. Such images are not used.')
        elif unused and not self.files.split:
            notes.append(
                f'{unused[0]} has no image in {self.files.images}{_format_remainder(unused)}.'
            )
        return Pairing(pairs, list(map(InputError, problems)), notes)

    def _find_unmatched(self, matches: Matches) -> list[Path]:
        return [p for p in self.selected if p not in matches.entries and p not in matches.ambiguous]

    def _read_split(self, split: Path) -> set[Path]:
        if not split.exists():
            raise InputError(f'The split file {split} does not exist: correct --split.')
        selected, unknown, duplicates = set(), [], []
        for line_number, line in read_lines(split):
            # A stem may itself end like an image, as in a.jpg.png.
            paths = self.find_paths(convert_to_key(f'{line}.png'))
            paths = paths or self.find_paths(convert_to_key(line))
            if not paths:
                unknown.append(f'Line {line_number} of {split} names {line!r}')
            elif len({self.keys[path] for path in paths}) > 1:
                duplicates.append(f'{paths[0]} and {paths[1]}')
            else:
                selected.update(paths)
        if unknown:
            self._problems.append(
                f'{unknown[0]}, which is not in {self.files.images}{_format_remainder(unknown)}.'
            )
        self._problems += _describe_duplicates(duplicates)
        return selected


class _KeyIndex(Generic[Entry]):
    """Entries by their key, and by each sequence of its last path components."""

    def __init__(self, keys: Mapping[Entry, str]) -> None:
        self._by_key: dict[str, list[Entry]] = defaultdict(list)
        self._by_tail: dict[str, list[Entry]] = defaultdict(list)
        for entry, key in keys.items():
            self._by_key[key].append(entry)
            for tail in _get_tails(key):
                self._by_tail[tail].append(entry)

    def find_entries(self, key: str) -> list[Entry]:
        return self.find_best_match(key)[1]

    def find_best_match(self, key: str, root: str = '') -> tuple[float, list[Entry]]:
        """Return the entries with ``key``, or else the longest tail of ``root + key``, and a score."""
        if key in self._by_key:
            return float('inf'), self._by_key[key]
        tail = next((tail for tail in _get_tails(root + key) if tail in self._by_tail), '')
        return len(tail), self._by_tail[tail] if tail else []


def _describe_duplicates(pairs: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(pairs))
    remainder = _format_remainder(distinct)
    return [f'{pair} have the same stem{remainder}: rename or remove one.' for pair in distinct[:1]]


def _describe_near_matches(image: Path, matches: Matches) -> str:
    descriptions = list(matches.unused.values())[:_MAX_NEAR_MATCH_CANDIDATES]
    by_name = {_get_stem(text): text for text in descriptions}
    nearest = [by_name[n] for n in difflib.get_close_matches(image.name, by_name, n=2, cutoff=0)]
    return f'; the nearest names without an image are {" and ".join(nearest)}' if nearest else ''


def _format_remainder(cases: Sequence[object]) -> str:
    return f' (the first of {len(cases)} such cases)' if len(cases) > 1 else ''


def _get_relative_key(path: Path, directory: Path) -> str:
    relative_path = '/'.join(path.parts[len(directory.parts) :])
    return unicodedata.normalize('NFC', relative_path.rpartition('.')[0])


def _get_tails(key: str) -> list[str]:
    parts = key.split('/')
    return ['/'.join(parts[index:]) for index in range(len(parts))]


def _get_stem(key: str) -> str:
    return key.rpartition('/')[2]
