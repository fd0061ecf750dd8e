"""A parallel scan of image and mask files, with a cache that file signatures invalidate."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from platformdirs import user_cache_path

from ...utils.errors import InputError
from ...utils.files import write_text


def scan_masks(
    pairs: Sequence[tuple[str, str]], scan_pair: Callable[[str, str], Any], cache_key: str
) -> list[Any]:
    """Apply ``scan_pair`` to each pair of files whose result is not cached.

    Args:
        pairs: The (image, mask) paths.
        scan_pair: Takes the two paths, and returns JSON-serializable data or raises InputError.
        cache_key: Identifies the behavior of ``scan_pair`` in the cache.

    Returns:
        The data or the InputError of each pair.
    """
    if not pairs:
        return []
    # All images of a COCO file have the same mask path.
    keys = [f'{os.path.abspath(mask)}\n{os.path.abspath(image)}' for image, mask in pairs]
    root = os.path.commonpath([os.path.abspath(mask) for _, mask in pairs])
    digest = hashlib.sha256(os.fsencode(root + cache_key)).hexdigest()[:24]
    cache_file = user_cache_path('mmcsseg') / f'masks-3-{digest}.json'
    cache: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        cache = json.loads(cache_file.read_bytes())

    signatures = [get_file_signature(image) + get_file_signature(mask) for image, mask in pairs]
    stale = [i for i, key in enumerate(keys) if cache.get(key, [None])[0] != signatures[i]]
    problems = {}

    def update_cache(index: int) -> None:
        try:
            cache[keys[index]] = [signatures[index], scan_pair(*pairs[index])]
        except InputError as problem:
            # Without its traceback, which holds the decoded mask.
            problems[index] = InputError(str(problem))

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        list(pool.map(update_cache, stale))
    if stale:
        with suppress(OSError):  # The cache directory may be read-only.
            write_text(cache_file, json.dumps(cache))
    return [problems.get(index) or cache[key][1] for index, key in enumerate(keys)]


def get_file_signature(path: str | os.PathLike) -> list[int]:
    """Return numbers that change when the file at ``path`` does; none if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
