"""Atomic file output and content digests."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def open_atomic(path: str | Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces ``path`` if the block raises no exception."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f'.{path.name}.{os.getpid()}.partial')
    try:
        with temporary_path.open('wb') as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write ``text`` to ``path`` atomically, as UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode())


def compute_file_digest(path: str | Path) -> str:
    """Return the digest of the file at ``path``."""
    return compute_digest(Path(path).read_bytes())


def compute_data_digest(value: Any) -> str:
    """Return the digest of ``value`` as JSON with sorted keys."""
    return compute_digest(json.dumps(value, sort_keys=True, default=str).encode())


def compute_digest(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of ``content``."""
    return hashlib.sha256(content).hexdigest()[:16]
