"""A run's metrics after each step, as JSON and as text tables."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..continual import Scenario
from ..utils.errors import InputError
from ..utils.outputs import write_output
from ..utils.provenance import RESULTS_JSON, RESULTS_TEXT, FileKind
from .metrics.step_iou import compute_mean
from .tables import format_terminal_table

FORMAT = 1
_MIN_RETAINED_FRACTION = 0.7


def list_result_files(path: Path) -> dict[Path, FileKind]:
    """The files that :meth:`Results.save` writes for ``path``."""
    return {path: RESULTS_JSON, path.with_suffix('.txt'): RESULTS_TEXT}


@dataclass
class Results:
    """The content of ``results.json``; docs/training.md describes each field."""

    name: str
    scenario: dict[str, Any]
    protocol: dict[str, Any]
    seed: int | None
    global_batch: int | None
    versions: dict[str, str]
    colours: dict[str, list[int]] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    def add(self, metrics: dict[str, Any]) -> None:
        """Record a step's ``metrics`` and its forgetting, the mean drop of each class from its best IoU."""
        self.steps = [entry for entry in self.steps if entry['step'] < metrics['step']]
        drops = []
        for name, iou in metrics['iou'].items():
            before = [e['iou'][name] for e in self.steps if e['iou'].get(name) is not None]
            if before and iou is not None:
                drops.append(max(before) - iou)
        self.steps.append({**metrics, 'forgetting': compute_mean(drops)})

    def get_forgetting_warning(self) -> str | None:
        """Return a warning if the last step lost over 30% of the earlier classes' mIoU, else None."""
        if len(self.steps) < 2:
            return None
        previous, last = self.steps[-2:]
        names = [name for name in previous['iou'] if name != self.scenario['background']]
        before, after = (
            compute_mean(entry['iou'].get(name) for name in names) for entry in (previous, last)
        )
        if before is None or after is None or after >= _MIN_RETAINED_FRACTION * before:
            return None
        return (
            f'Old classes collapsed in step {last["step"]}: their mIoU fell from {before:.1f} to '
            f'{after:.1f}. On small steps, use a method that distils, freeze the norm statistics '
            'and lower later_steps.lr_mult (see docs/methods.md).'
        )

    def format_step_table(self) -> str:
        """Return a table with one row per step."""
        steps, keys = Scenario.from_dict(self.scenario).steps, ['old', 'new', 'all', 'forgetting']
        if self.scenario['background'] is not None:
            keys.insert(3, 'all_without_background')
        rows = [[e['step'], steps[e['step']].summary, *map(e.get, keys)] for e in self.steps]
        return format_terminal_table(['step', 'adds', *(k.replace('_', ' ') for k in keys)], rows)

    def format_group_line(self) -> str:
        """Return the last step's mIoU for each group of classes, and the background's IoU."""
        last, background = self.steps[-1], self.scenario['background']
        groups = {**last.get('groups', {}), 'background': last['iou'].get(background)}
        return ', '.join(f'{name} {iou:.1f}' for name, iou in groups.items() if iou is not None)

    def format_class_table(self, step_count: int = 8) -> str:
        """Return each class's IoU in the last ``step_count`` steps, and its last precision and recall."""
        steps = self.steps[-step_count:]
        columns = {f'IoU, step {entry["step"]}': entry['iou'] for entry in steps}
        columns |= {key: steps[-1].get(key, {}) for key in ('precision', 'recall')}
        rows = [
            [name, *(column.get(name) for column in columns.values())] for name in steps[-1]['iou']
        ]
        return format_terminal_table(['class', *columns], rows)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the format version as JSON-serializable data."""
        return {'format': FORMAT, **vars(self)}

    def save(self, path: Path) -> None:
        """Write ``path`` as JSON, and the tables beside it as text."""
        write_output(path, RESULTS_JSON, json.dumps(self.to_dict(), ensure_ascii=False) + '\n')
        versions = ', '.join(f'{name} {version}' for name, version in self.versions.items())
        header = f'{self.name}: seed {self.seed}, global batch {self.global_batch}\n{versions}'
        # Laying out every step's column after every step would take quadratic time.
        is_last = self.steps[-1]['step'] == len(self.scenario['steps']) - 1
        class_table = self.format_class_table(len(self.steps) if is_last else 8)
        sections = [header, self.format_step_table(), self.format_group_line(), class_table]
        write_output(path.with_suffix('.txt'), RESULTS_TEXT, '\n\n'.join(sections) + '\n')

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> 'Results':
        """Build the results from the output of :meth:`to_dict`."""
        if data['format'] > FORMAT:
            raise InputError(f'These results have format {data["format"]}: upgrade mmcsseg.')
        fields = {key: value for key, value in data.items() if key != 'format'}
        # Older files have training times only for their evaluated steps.
        seconds = {
            str(s['step']): s['training_seconds'] for s in data['steps'] if 'training_seconds' in s
        }
        return cls(**{'seconds': seconds, **fields})
