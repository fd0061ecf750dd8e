"""Training and testing under mmengine's own loops, for a config without a scenario or with TTA."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ...compat import strip_scopes
from ...datasets.dataset_wrappers import StepEvalDataset
from ...evaluation.writers import check_evaluator_outputs, guard_evaluator
from ...utils.config_writing import format_config, list_config_files
from ...utils.device import select_device
from ...utils.errors import InputError
from ...utils.outputs import check_outputs, is_replaceable, write_output
from ...utils.provenance import RUN_CONFIG, define_text_kind
from .guarded_runner import GuardedRunner
from .work_dir import WorkDir

_LAST_CHECKPOINT = define_text_kind(r'[^\n]*\.pth\Z')


def build_plain_runner(config: Config, runner_class: type = Runner) -> Runner:
    """Build ``runner_class`` with the guards and the device of :class:`GuardedRunner`."""
    for split in ('train', 'val', 'test'):
        if evaluator := config.get(f'{split}_evaluator'):
            # A dict with `metrics` describes a whole evaluator.
            is_whole = isinstance(evaluator, dict) and 'metrics' in evaluator
            parent, key = (evaluator, 'metrics') if is_whole else (config, f'{split}_evaluator')
            parent[key] = guard_evaluator(parent[key])
        if config.get(f'{split}_dataloader') and select_device().type == 'cpu':
            config[f'{split}_dataloader'].pop('pin_memory', None)
    bases = (GuardedRunner, runner_class) if issubclass(runner_class, Runner) else (runner_class,)
    guarded_class: Any = type(runner_class.__name__, bases, {})
    return guarded_class.from_cfg(config)


def train_plain(config: Config, runner_class: type) -> None:
    """Train a plain mmseg config, unless that would replace the checkpoints of another run."""
    is_amp = (config.get('optim_wrapper') or {}).get('type') == 'AmpOptimWrapper'
    if is_amp and select_device().type == 'cpu':
        raise InputError(
            "mmengine's AmpOptimWrapper needs CUDA: on the CPU, train a plain mmseg config without --amp."
        )
    source = format_config(strip_scopes(config.to_dict()), 'train')
    runner = build_plain_runner(config, runner_class)
    work_dir = WorkDir(runner.work_dir)
    with work_dir.acquire_lock() if runner.rank == 0 else nullcontext():
        _check_checkpoints(runner)
        check_split_outputs(runner, 'val')
        # The log directory has a copy too, so an existing file need not stop the run.
        path = work_dir.path / f'{Path(config.filename or runner.timestamp).stem}.py'
        if runner.rank == 0 and is_replaceable(path, RUN_CONFIG, list_config_files(config)):
            write_output(path, RUN_CONFIG, source)
        runner.train()


def check_split_outputs(runner: Runner, split: str) -> None:
    """Check the files that evaluating ``split``, ``'val'`` or ``'test'``, will write."""

    def list_samples() -> list[tuple[str, str | None]]:
        dataset = getattr(runner, f'{split}_dataloader').dataset
        if isinstance(dataset, StepEvalDataset):
            return [(item.image, item.source.masks[item.sample_index]) for item in dataset.items]
        infos = map(dataset.get_data_info, range(len(dataset)))
        return [(info['img_path'], info.get('seg_map_path')) for info in infos]

    evaluator = runner.cfg.get(f'{split}_evaluator')
    metrics = evaluator['metrics'] if isinstance(evaluator, dict) else evaluator
    check_evaluator_outputs(metrics, list_samples)


def _check_checkpoints(runner: Runner) -> None:
    """mmengine's ``CheckpointHook`` overwrites and prunes whatever has the names that it uses."""
    work_dir, config = Path(runner.work_dir), runner.cfg
    pointer = work_dir / 'last_checkpoint'
    check_outputs({pointer: _LAST_CHECKPOINT}, option='--work-dir')
    for hook in (hook for hook in runner.hooks if isinstance(hook, CheckpointHook)):
        is_elsewhere = hook.out_dir not in (None, runner.work_dir)
        directory = Path(hook.out_dir, work_dir.name) if is_elsewhere else work_dir
        pattern = r'\d+'.join(map(re.escape, re.split(r'\{.*?\}', hook.filename_tmpl)))
        existing = [p for p in directory.glob('*') if re.fullmatch(rf'(best_.*)?{pattern}', p.name)]
        if config.get('load_from'):
            is_resumable = Path(config.load_from).parent.resolve() == directory.resolve()
        else:
            is_resumable = pointer.exists()
        if existing and not (config.get('resume') and is_resumable):
            remedy = ', or pass --resume to continue it' if is_resumable else ''
            raise InputError(
                f'The work directory {directory} holds another run ({min(existing).name}): choose '
                f'another --work-dir{remedy}.'
            )
