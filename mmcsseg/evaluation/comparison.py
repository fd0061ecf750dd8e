"""The comparison table of several finished runs, with means and standard deviations."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from ..continual import Scenario
from ..utils.outputs import write_output
from ..utils.provenance import define_text_kind
from . import tables
from .metrics.step_iou import compute_mean
from .results import Results

_METRIC_COLUMNS = ('Old', 'New', 'All')
_COST_COLUMNS = ('Minutes', 'Stored images', 'Parameters (M)')
# Each format is recognized by its header row.
TABLE_KINDS = dict.fromkeys(
    ('.txt', '.md', '.tex', '.csv'),
    define_text_kind(
        r'([-+]+\n|\\begin\{tabular\}.*\n\\toprule\n)?[| ]*Method\W.*Runs\W+Old\W.*Parameters \(M\)'
    ),
)


@dataclass
class RunRecord:
    """One finished run."""

    method: str
    order: str
    work_dir: Path
    results: Results
    parameter_count: int

    @cached_property
    def scenario(self) -> Scenario:
        return Scenario.from_dict(self.results.scenario)

    def get_table_values(self, old_classes: Sequence[str]) -> list[float | None]:
        """Return the value of each metric and cost column.

        Args:
            old_classes: The classes that count as old if this run is joint training.
        """
        last, is_joint = self.results.steps[-1], len(self.scenario.steps) == 1
        old, new = (None, None) if is_joint else (last['old'], last['new'])
        if is_joint and len(old_classes) < len(last['iou']):
            old = compute_mean(iou for name, iou in last['iou'].items() if name in old_classes)
            new = compute_mean(iou for name, iou in last['iou'].items() if name not in old_classes)
        seconds = sum(s for step, s in self.results.seconds.items() if is_joint or step != '0')
        costs = [seconds / 60, last.get('stored_images', 0), self.parameter_count / 1e6]
        return [old, new, last['all'], *costs]


class ComparisonTable:
    """One row for each method and class order, and one more for a method that has several orders."""

    def __init__(self, records: Sequence[RunRecord]) -> None:
        continual = [record for record in records if len(record.scenario.steps) > 1] or records
        old_classes = {record.order: record.scenario.get_seen_classes(0) for record in continual}
        self._has_orders = len(old_classes) > 1
        self._rows: list[tuple[list[str], list[list[Any]]]] = []
        for method, method_records in groupby(records, lambda record: record.method):
            by_order: dict[str, list] = {}
            for record in method_records:
                for order in [record.order] if record in continual else old_classes:
                    values = record.get_table_values(old_classes[order])
                    by_order.setdefault(order, []).append(values)
            if len(by_order) > 1 and record in continual:
                by_order['all'] = [run for runs in by_order.values() for run in runs]
            for order, runs in by_order.items():
                self._rows.append(([method, order] if self._has_orders else [method], runs))

    def __str__(self) -> str:
        return tables.format_terminal_table(*self._build_rows())

    def save(self, stem: Path) -> None:
        """Write the table as ``.txt``, ``.md``, ``.tex`` and ``.csv``."""
        for suffix, text in {
            '.txt': str(self),
            '.md': tables.format_markdown_table(*self._build_rows()),
            '.tex': tables.format_latex_table(*self._build_rows()),
            '.csv': tables.format_csv_table(*self._build_rows(has_sd_columns=True)),
        }.items():
            write_output(stem.with_suffix(suffix), TABLE_KINDS[suffix], text + '\n')

    def _build_rows(self, has_sd_columns: bool = False) -> tuple[list[str], list[list[Any]]]:
        """Return the header and rows. ``has_sd_columns`` gives each standard deviation a column."""
        header = ['Method', 'Order', 'Runs'] if self._has_orders else ['Method', 'Runs']
        for name in _METRIC_COLUMNS:
            header += [name, f'{name} SD'] if has_sd_columns else [name]
        rows = []
        for names, runs in self._rows:
            columns = [[v for v in column if v is not None] for column in zip(*runs, strict=True)]
            row: list[Any] = [*names, len(runs)]
            for values in columns[: len(_METRIC_COLUMNS)]:
                mean, sd = compute_mean(values), statistics.stdev(values) if values[1:] else None
                formatted = mean if sd is None else f'{mean:.1f} ± {sd:.1f}'
                row += [mean, sd] if has_sd_columns else [formatted]
            minutes, image_count, millions = map(statistics.fmean, columns[len(_METRIC_COLUMNS) :])
            rows.append([*row, minutes, round(image_count), millions])
        return [*header, *_COST_COLUMNS], rows
