"""Training a grid of methods, class orders and seeds under one protocol, for one table."""

import gc
import json
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.registry import init_default_scope

from ..checkpoint.format import Checkpoint
from ..compat import strip_scopes
from ..continual import Scenario
from ..datasets import ScenarioData
from ..engine import Interrupted
from ..engine.options import validate_config
from ..engine.runner.evaluation_loop import StepEvaluator
from ..engine.runner.work_dir import WorkDir, check_same_run
from ..evaluation.comparison import TABLE_KINDS, ComparisonTable, RunRecord
from ..utils.config_loading import load_config
from ..utils.config_writing import list_config_files
from ..utils.device import DeviceSource, use_device
from ..utils.errors import InputError
from ..utils.files import compute_data_digest
from ..utils.outputs import check_outputs, write_output
from ..utils.provenance import REPORT, FileKind
from ..visualization.report import render_report
from .comparison_checks import check_orders, check_protocols, get_protocol, get_step_0_identity
from .train import train

_NORM_BUFFERS = ('running_mean', 'running_var')

Order = str | Sequence[int | str]


@dataclass
class Comparison:
    """The result of :func:`compare`.

    Attributes:
        table: The table of the finished runs, if there are any.
        failures: The error message of each failed run, by work directory.
    """

    table: ComparisonTable | None = None
    failures: dict[Path, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.table or 'No run has finished.')


@dataclass
class _Run:
    """One run of the grid. ``step_0`` is the run that trains its shared step 0, if any."""

    work_dir: Path
    config: dict[str, Any]
    step_0: '_Run | None' = None


def compare(
    configs: Sequence[str | Path],
    work_dir: str | Path = 'work_dirs/comparison',
    *,
    seeds: Sequence[int] | None = None,
    orders: Sequence[Order] = ('default',),
    own_step_0: bool = False,
    options: Mapping[str, Any] | None = None,
    device: DeviceSource = None,
) -> Comparison:
    """Train the unfinished runs of a grid, and write ``comparison.*`` and ``report.html``.

    Args:
        configs: One config per method. The file name is the method's name.
        work_dir: The output directory. The table includes all finished runs in it.
        seeds: By default each config's own.
        orders: Each is ``'default'``, ``'shuffle:N'``, or the classes in the order of learning.
        own_step_0: Train step 0 for each seed instead of sharing it.
        options: Config overrides for every run, as for ``train``.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The table and the failed runs.
    """
    root, result = Path(work_dir), Comparison()
    names = [Path(str(source).rpartition('::')[2]).stem for source in configs]
    if len(set(names)) < len(names):
        raise InputError(f'Two configs are called {max(names, key=names.count)}: rename one.')
    init_default_scope('mmseg')
    runs: dict[Path, _Run] = {}
    protocols, config_files = {}, []
    for name, source in zip(names, configs, strict=True):
        loaded_config = load_config(source, options)
        config_files += list_config_files(loaded_config)
        config = strip_scopes(loaded_config)
        validate_config(config)
        data = ScenarioData(config)
        last_step = len(data.scenario.steps) - 1
        eval_protocol = StepEvaluator(config, data, 'val').get_protocol(last_step)
        protocols[str(source)] = get_protocol(config, data.scenario, eval_protocol)
        for order in orders if last_step else ['default']:
            for seed in seeds or [(config.get('randomness') or {}).get('seed') or 0]:
                run = _plan_run(root, name, config, order, seed, own_step_0)
                runs[run.work_dir] = run
    # An interrupted shared step 0 must resume with the config that it started with.
    step_0_runs: dict[Path, _Run] = {}
    for run in runs.values():
        run.step_0 = run.step_0 and step_0_runs.setdefault(run.step_0.work_dir, run.step_0)

    _check_grid_outputs(root, [*runs, *step_0_runs], config_files)
    with use_device(device), WorkDir(root).acquire_lock():
        records, finished_protocols = _load_finished_runs(root, names)
        check_protocols({**finished_protocols, **protocols})
        scenarios = [(run.work_dir, ScenarioData(run.config).scenario) for run in runs.values()]
        check_orders([(record.work_dir, record.scenario) for record in records] + scenarios)
        for run in runs.values():
            try:
                _complete_run(run)
            except Interrupted as stop:
                stop.args = ('Stopped. Run the same command to resume.',)
                raise
            except Exception as error:  # A failed run must not stop the others.
                result.failures[run.work_dir] = f'{run.work_dir} failed: {error}'
                print_log(result.failures[run.work_dir], 'current')
            gc.collect()
        records, _ = _load_finished_runs(root, names)
        if records := [record for record in records if record.work_dir not in result.failures]:
            result.table = ComparisonTable(records)
            result.table.save(root / 'comparison')
            titles = [record.work_dir.relative_to(root).as_posix() for record in records]
            page = render_report([record.work_dir for record in records], titles)
            write_output(root / 'report.html', REPORT, page)
    return result


def _check_grid_outputs(root: Path, directories: Sequence[Path], config_files: list[str]) -> None:
    outputs = {root / f'comparison{suffix}': kind for suffix, kind in TABLE_KINDS.items()}
    outputs[root / 'report.html'] = REPORT
    for work_dir in map(WorkDir, directories):
        work_dir.check_training_outputs(config_files, resume=True)
        # A run skips a foreign config.py, but cannot tell that it is an input of the comparison.
        outputs[work_dir.config] = FileKind(lambda path: True)
    check_outputs(outputs, config_files, '--work-dir')


def _plan_run(
    root: Path, name: str, config: dict, order: Order, seed: int, own_step_0: bool
) -> _Run:
    label, classes = _parse_order(order, ScenarioData(config).scenario)
    ordered = {} if classes is None else {'scenario.order': classes}
    shared = strip_scopes(load_config(Config(config), ordered))
    seeded = strip_scopes(load_config(Config(config), {**ordered, 'randomness.seed': seed}))
    run = _Run(root / name / label / f'seed_{seed}', seeded)
    scenario = ScenarioData(seeded).scenario
    has_start = config.get('load_from') and config.get('start_step') != 0
    if len(scenario.steps) > 1 and not has_start:
        step_0_config = seeded if own_step_0 else shared
        digest = compute_data_digest(get_step_0_identity(step_0_config, scenario))
        run.step_0 = _Run(root / 'step_0' / digest, {**step_0_config, 'last_step': 0})
    return run


def _parse_order(order: Order, scenario: Scenario) -> tuple[str, list[Any] | None]:
    """Return the directory name for ``order``, and the value for ``scenario.order``."""
    if order == 'default':
        return 'default', None
    if isinstance(order, str) and (match := re.fullmatch(r'shuffle:(\d+)', order)):
        seen = scenario.get_seen_classes(len(scenario.steps))
        classes = [name for name in seen if name != scenario.background]
        return f'shuffle_{match[1]}', random.Random(int(match[1])).sample(classes, len(classes))
    items = [item.strip() for item in order.split(',')] if isinstance(order, str) else order
    parsed = [int(item) if str(item).isdecimal() else item for item in items]
    return f'order_{compute_data_digest(parsed)[:6]}', parsed


def _complete_run(run: _Run) -> None:
    config, directory = run.config, WorkDir(run.work_dir)
    if run.step_0:
        start = WorkDir(run.step_0.work_dir).get_step_path(0)
        config = {**config, 'load_from': str(start), 'start_step': None}
    if last := _load_final_checkpoint(directory):
        batch_size = config['train_dataloader'].get('batch_size', 1)
        check_same_run(last, config, batch_size, run.work_dir)
        # The directory name identifies the step 0, even if the comparison has been moved.
        actual, expected = last.config.get('load_from'), config.get('load_from')
        if Path(actual or '').parts[-2:] != Path(expected or '').parts[-2:]:
            raise InputError(
                f'its load_from is {actual}, not {expected}: delete it, or choose another --work-dir.'
            )
        return
    if run.step_0 and not start.exists():
        train(Config(run.step_0.config), run.step_0.work_dir, resume=True)
    train(Config(config), run.work_dir, resume=True)


def _load_final_checkpoint(directory: WorkDir) -> Checkpoint | None:
    """Return the last step's checkpoint if the run has trained and evaluated it, else None."""
    if not directory.results.exists():
        return None
    results = json.loads(directory.results.read_bytes())
    last = len(results['scenario']['steps']) - 1
    is_finished = results['steps'][-1]['step'] == last and directory.get_step_path(last).exists()
    return Checkpoint.load(directory.get_step_path(last)) if is_finished else None


def _load_finished_runs(
    root: Path, method_order: Sequence[str]
) -> tuple[list[RunRecord], dict[str, dict]]:
    """Return the finished runs under ``root``, sorted by ``method_order``, and their protocols."""
    records, protocols = [], {}
    for work_dir in sorted(root.glob('*/*/seed_*')):
        if last := _load_final_checkpoint(WorkDir(work_dir)):
            parameter_count = sum(
                value.numel()
                for key, value in last.weights.items()
                if value.is_floating_point() and not key.endswith(_NORM_BUFFERS)
            )
            method, order, _ = work_dir.relative_to(root).parts
            records.append(RunRecord(method, order, work_dir, last.results, parameter_count))
            protocol = get_protocol(last.config, last.scenario, last.results.protocol)
            protocols[str(work_dir)] = protocol
    ranks = {name: index for index, name in enumerate(method_order)}
    return sorted(records, key=lambda record: ranks.get(record.method, len(ranks))), protocols
