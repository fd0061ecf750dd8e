"""One self-contained HTML page for one or several runs."""

import base64
import json
import mimetypes
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from ..continual import Scenario
from ..evaluation.results import Results
from ..utils.errors import InputError

_MIN_IOU_DROP = 5.0
"""The points of IoU that a class must have lost to be listed."""


@dataclass
class RunReport:
    """A work directory's results, and what the page derives from them."""

    work_dir: Path
    title: str
    results: Results

    @classmethod
    def load(cls, work_dir: Path, title: str) -> 'RunReport':
        """Read a training run's results or, if there are none, those of ``mmcsseg test``."""
        paths = list(work_dir.glob('results.json')) or list(work_dir.glob('test_step_*.json'))
        if not paths:
            raise InputError(
                f'{work_dir} holds no results: name the --work-dir of `mmcsseg train` or `mmcsseg test`.'
            )
        parts = sorted(map(_load_results, paths), key=lambda results: results.steps[-1]['step'])
        merged = replace(parts[-1], steps=[])
        scenario = Scenario.from_dict(merged.scenario)
        for part in parts:
            step = part.steps[-1]['step']
            if mismatch := scenario.find_mismatch(Scenario.from_dict(part.scenario), step):
                raise InputError(
                    f'{work_dir} holds the results of unrelated models ({mismatch}): '
                    'test each into its own --work-dir.'
                )
            for entry in part.steps:
                merged.add(entry)
        return cls(work_dir, title, merged)

    @property
    def last(self) -> dict[str, Any]:
        return self.results.steps[-1]

    def describe_step(self, step: int) -> str:
        """Return a summary of the classes or domains that ``step`` adds."""
        return Scenario.from_dict(self.results.scenario).steps[step].summary

    def list_forgotten_classes(self) -> list[dict[str, Any]]:
        """Return each class that dropped from its best IoU, and the classes that gained its pixels."""
        rows = []
        for name, iou in self.last['iou'].items():
            entries = [entry for entry in self.results.steps if entry['iou'].get(name) is not None]
            best = max(entries, key=lambda entry: entry['iou'][name], default=None)
            if iou is None or best is None or best['iou'][name] - iou < _MIN_IOU_DROP:
                continue
            before, after = (_convert_to_percent(e['confusion'][name]) for e in (best, self.last))
            gains = Counter({key: after[key] - before.get(key, 0) for key in after if key != name})
            largest = [(other, gain) for other, gain in gains.most_common(4) if gain >= 1]
            row = {'name': name, 'best': best['iou'][name], 'step': best['step'], 'last': iou}
            rows.append({**row, 'gains': largest})
        return sorted(rows, key=lambda row: row['last'] - row['best'])

    def list_samples(self) -> list[dict[str, Any]]:
        """Return each sample's name and thumbnails: its image, target and prediction per step."""
        predictions = [
            {sample['image']: sample['prediction'] for sample in entry.get('samples', ())}
            for entry in self.results.steps
        ]
        rows = []
        for sample in self.last.get('samples', ()):
            names = [by_image.get(sample['image']) for by_image in predictions]
            urls = [self._embed_thumbnail(n) for n in (sample['image'], sample['truth'], *names)]
            if urls[0]:
                rows.append({'name': sample['name'], 'urls': urls})
        return rows

    def _embed_thumbnail(self, name: str | None) -> str | None:
        # Only the file name is used, so the results cannot refer to a file outside this run.
        path = self.work_dir / 'samples' / Path(name or '').name
        if path.suffix not in ('.jpg', '.png') or not path.is_file():
            return None
        return f'data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}'


def render_report(work_dirs: Sequence[Path], titles: Sequence[str] = ()) -> str:
    """Return the HTML page for ``work_dirs``. ``titles`` defaults to the directory names."""
    names = list(titles) or [work_dir.resolve().name for work_dir in work_dirs]
    runs = [
        RunReport.load(work_dir, name if names.count(name) == 1 else str(work_dir))
        for work_dir, name in zip(work_dirs, names, strict=True)
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters['metric'] = lambda value: '–' if value is None else f'{value:.1f}'
    template = Path(__file__).with_name('report.html').read_text(encoding='utf-8')
    return environment.from_string(template).render(
        runs=runs,
        last_step=max(run.last['step'] for run in runs),
        comparable=all(run.results.protocol == runs[0].results.protocol for run in runs),
    )


def _load_results(path: Path) -> Results:
    try:
        return Results.from_dict(json.loads(path.read_bytes()))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f'{path} is damaged or is not from mmcsseg ({error}).') from error


def _convert_to_percent(counts: dict[str, int]) -> dict[str, float]:
    total = sum(counts.values())
    return {name: 100 * count / total for name, count in counts.items()}
