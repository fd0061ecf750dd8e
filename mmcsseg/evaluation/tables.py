"""Table formatting. Each format escapes the characters that it would interpret."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from prettytable import PrettyTable

Rows = Sequence[Sequence[Any]]

_LATEX_ESCAPES = str.maketrans({
    '\\': r'\textbackslash{}', '~': r'\textasciitilde{}', '^': r'\textasciicircum{}',
    '<': r'\textless{}', '>': r'\textgreater{}', '|': r'\textbar{}', '±': r'$\pm$',
    '[': '{[}', '*': '{*}', **{mark: f'\\{mark}' for mark in '&%$#_{}'},
})  # fmt: skip
_MARKDOWN_SYNTAX = re.compile(r'[\\`*_\[\]<>|&~$:@#]')
_NUMBER = re.compile(r'-|-?[\d.,]+( ± [\d.]+)?')


def format_terminal_table(header: Sequence[str], rows: Rows) -> str:
    """Return an ASCII table with text aligned left and numbers aligned right."""
    table = PrettyTable([_format_cell(name) for name in header], align='r')
    for name, is_text in zip(table.field_names, _find_text_columns(header, rows), strict=True):
        if is_text:
            table.align[name] = 'l'
    table.add_rows([[_format_cell(value) for value in row] for row in rows])
    return table.get_string()


def format_markdown_table(header: Sequence[str], rows: Rows) -> str:
    """Return a GitHub-flavored Markdown table."""
    head, *body = (
        '| ' + ' | '.join(_MARKDOWN_SYNTAX.sub(r'\\\g<0>', _format_cell(v)) for v in row) + ' |'
        for row in (header, *rows)
    )
    rules = ['---|' if is_text else '--:|' for is_text in _find_text_columns(header, rows)]
    return '\n'.join([head, '|' + ''.join(rules), *body])


def format_latex_table(header: Sequence[str], rows: Rows) -> str:
    """Return a LaTeX ``tabular`` with booktabs rules."""
    head, *body = (
        ' & '.join(_format_cell(value).translate(_LATEX_ESCAPES) for value in row) + r' \\'
        for row in (header, *rows)
    )
    columns = ''.join('l' if is_text else 'r' for is_text in _find_text_columns(header, rows))
    lines = [rf'\begin{{tabular}}{{{columns}}}', r'\toprule', head, r'\midrule', *body]
    return '\n'.join([*lines, r'\bottomrule', r'\end{tabular}'])


def format_csv_table(header: Sequence[str], rows: Rows) -> str:
    """Return CSV with unrounded numbers. Text that a spreadsheet would evaluate gets an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator='\n').writerows(
        [re.sub(r'^(?=\s*[=+\-@])', "'", _format_cell(v)) if isinstance(v, str) else v for v in row]
        for row in (header, *rows)
    )
    return text.getvalue().rstrip('\n')


def _find_text_columns(header: Sequence[str], rows: Rows) -> list[bool]:
    return [
        not all(_NUMBER.fullmatch(_format_cell(row[column])) for row in rows)
        for column in range(len(header))
    ]


def _format_cell(value: Any) -> str:
    if value is None:
        return '-'
    if isinstance(value, float):
        return f'{value:.1f}'
    # Control characters would move the cursor or start a row.
    return ''.join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
