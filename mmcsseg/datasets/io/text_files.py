"""Reading the text files of a dataset."""

from pathlib import Path

from ...utils.errors import InputError


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file at ``path``, without a byte order mark."""
    try:
        return path.read_text(encoding='utf-8-sig')
    except OSError as error:
        raise InputError(f'{path} cannot be read ({error.strerror}).') from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text: save it as UTF-8.') from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the (line number, stripped text) of each line of ``path`` that is not blank."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [(line_number, line) for line_number, line in lines if line]
