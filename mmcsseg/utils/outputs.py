"""The guard on every output: it never replaces an input, or a file that mmcsseg did not write.

A command calls :func:`check_outputs` before it starts any work. It then writes through
:func:`open_output`, which checks the file again, since it may have appeared in the meantime.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from PIL import Image

from .errors import InputError
from .files import open_atomic
from .provenance import NEW_FILE, FileKind, define_png_kind, sign_png


def check_outputs(
    outputs: Mapping[Path, FileKind], inputs: Iterable[object] = (), option: str = '--out'
) -> None:
    """Check that every output may be written.

    Args:
        outputs: Each path that a command may write or delete, and the kind of file that it writes there.
        inputs: The files that the command reads. Items that are not paths are skipped.
        option: The option that selects the outputs, for error messages.

    Raises:
        InputError: An output is an input, a link, a file of another kind, or cannot be created.
    """
    paths = (Path(path).expanduser() for path in inputs if isinstance(path, str | os.PathLike))
    input_ids = {_get_file_id(path): path for path in paths if os.path.exists(path)}
    for path, kind in outputs.items():
        if conflict := _find_conflict(resolve_output(path), kind, input_ids):
            raise InputError(f'{path} {conflict}: choose another {option}.')


def is_replaceable(path: Path, kind: FileKind, inputs: Iterable[object] = ()) -> bool:
    """Whether :func:`check_outputs` accepts ``path``."""
    with suppress(InputError):
        check_outputs({path: kind}, inputs)
        return True
    return False


def resolve_output(path: Path) -> Path:
    """The directory entry that writing ``path`` replaces, also if ``..`` follows a missing directory."""
    return Path(os.path.realpath(path.parent), path.name)


@contextmanager
def open_output(path: Path, kind: FileKind) -> Iterator[BinaryIO]:
    """Open a file that atomically replaces ``path``, which must be absent or of this ``kind``."""
    check_outputs({path: kind}, option='output path')
    with open_atomic(resolve_output(path)) as file:
        yield file


def write_output(path: Path, kind: FileKind, content: str | bytes) -> None:
    """Write ``content`` through :func:`open_output`, text as UTF-8."""
    with open_output(path, kind) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_png(path: Path, image: Image.Image, command: str, kind: FileKind | None = None) -> None:
    """Write ``image`` as a signed PNG, in place of ``kind`` or an earlier PNG of ``command``."""
    with open_output(path, kind or define_png_kind(command)) as file:
        image.save(file, 'PNG', compress_level=3, pnginfo=sign_png(image, command))


def remove_output(path: Path, kind: FileKind) -> None:
    """Delete ``path`` if it is a file of this ``kind``."""
    path = resolve_output(path)
    if not path.is_symlink() and kind.recognizes(path):
        path.unlink()


@contextmanager
def lock_output(path: Path, lock_path: Path, option: str) -> Iterator[None]:
    """Keep other processes from writing ``path``, by a lock file that exists while it is held."""
    check_outputs({lock_path: NEW_FILE}, option=option)  # Locking truncates the file.
    lock_path = resolve_output(lock_path)
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f'Another run is writing to {path}: wait for it, or choose another {option}.'
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # On Windows it is open, and releasing deletes it.
            lock_path.unlink()
        lock.release()


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _find_conflict(
    path: Path, kind: FileKind, input_ids: Mapping[tuple[int, int], Path]
) -> str | None:
    directory = next(filter(os.path.lexists, path.parents), path)
    if not directory.is_dir():
        return f'cannot be created, since {directory} is a file'
    if not os.access(directory, os.W_OK | os.X_OK):
        return f'cannot be written, since {directory} is read-only'
    if path.exists() and _get_file_id(path) in input_ids:
        return f'would replace the input {input_ids[_get_file_id(path)]}'
    if path.is_symlink():
        return f'is a symbolic link to {os.readlink(path)}'
    if path.is_dir():
        return 'is a directory'
    # An empty file is what mktemp leaves for a command to write to.
    if not path.exists() or (path.is_file() and not path.stat().st_size) or kind.recognizes(path):
        return None
    return kind.conflict
