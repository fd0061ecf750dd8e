"""The HTML report."""

from collections.abc import Sequence
from pathlib import Path

from ..utils.errors import InputError
from ..utils.outputs import check_outputs, write_output
from ..utils.provenance import REPORT
from ..visualization.report import render_report


def report(work_dirs: str | Path | Sequence[str | Path], out: str | Path | None = None) -> Path:
    """Write one HTML page on one or several runs.

    Args:
        work_dirs: Work directories of ``train`` or ``test``.
        out: The HTML file, or a directory for ``report.html``; by default the first work directory.

    Returns:
        The path of the page.
    """
    directories = list(map(Path, [work_dirs] if isinstance(work_dirs, str | Path) else work_dirs))
    if not directories:
        raise InputError('There is no work directory to report on.')
    path = Path(out or directories[0])
    path = path if path.suffix.lower() in ('.html', '.htm') else path / 'report.html'
    check_outputs({path: REPORT})
    write_output(path, REPORT, render_report(directories))
    return path
