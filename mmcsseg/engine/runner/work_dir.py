"""A run's work directory: its lock, its files, and the checkpoint to resume from."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...checkpoint.format import Checkpoint, to_serializable
from ...evaluation.results import list_result_files
from ...utils.errors import InputError
from ...utils.outputs import check_outputs, lock_output
from ...utils.provenance import CHECKPOINT, RUN_CONFIG
from ...visualization.thumbnails import list_thumbnails

# The options that determine weights and metrics. Others, such as num_workers, may change on resuming.
_FIXED_OPTIONS = (
    'model', 'method', 'scenario', 'later_steps', 'optim_wrapper', 'param_scheduler', 'train_cfg',
    'randomness.seed', 'train_dataloader.dataset', 'auto_scale_lr', 'scoring',
    'val_dataloader.dataset', 'global batch',
)  # fmt: skip
_CHECKPOINT_NAME = r'(step_\d+|latest)\.pth'
_PARTIAL_NAME = rf'\.({_CHECKPOINT_NAME}|results\.(json|txt)|config\.py)\.\d+\.partial'


class WorkDir:
    """Holds ``step_N.pth`` for each finished step, and ``latest.pth`` for the current one."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.latest = self.path / 'latest.pth'
        self.results = self.path / 'results.json'
        self.config = self.path / 'config.py'

    def get_step_path(self, step: int) -> Path:
        """Return the path of the final checkpoint of ``step``."""
        return self.path / f'step_{step}.pth'

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the directory's exclusive lock, and remove the partial files of a killed run."""
        with lock_output(self.path, self.path / '.lock', '--work-dir'):
            for path in self.path.glob('.*.partial'):
                if re.fullmatch(_PARTIAL_NAME, path.name):
                    path.unlink()
            yield

    def holds_checkpoint(self, path: str | Path) -> bool:
        """Whether ``path`` is a checkpoint of the run in this directory."""
        path = Path(path).expanduser().resolve()
        is_checkpoint = re.fullmatch(_CHECKPOINT_NAME, path.name) is not None
        return is_checkpoint and path.parent == self.path.resolve()

    def check_training_outputs(self, config_files: Iterable[str], resume: bool) -> None:
        """Check the files that training replaces. It never replaces a ``step_N.pth``.

        Args:
            config_files: The files that the config was read from.
            resume: Whether the run is resumed, and so keeps a ``config.py`` that it cannot replace.
        """
        outputs = {self.latest: CHECKPOINT, **list_result_files(self.results)}
        if not resume:
            outputs[self.config] = RUN_CONFIG
        check_outputs(outputs | list_thumbnails(self.path), config_files, '--work-dir')

    def find_resume_path(self, resume: bool) -> Path | None:
        """Return the newest checkpoint; raise ``InputError`` if there is one and ``resume`` is False."""
        names = [path.name for path in self.path.glob('*.pth')]
        steps = [int(m[1]) for name in names if (m := re.fullmatch(r'step_(\d+)\.pth', name))]
        foreign = [name for name in names if re.fullmatch(r'(iter|epoch)_\d+\.pth', name)]
        has_checkpoints = bool(steps) or self.latest.exists()
        if foreign or (has_checkpoints and not resume):
            remedy = 'choose another --work-dir'
            if not foreign:
                remedy += ', or pass --resume to continue it'
            raise InputError(f'The work directory {self.path} holds another run: {remedy}.')
        if self.latest.exists() and Checkpoint.load(self.latest).step not in steps:
            return self.latest
        return self.get_step_path(max(steps)) if steps else None


def check_same_run(
    checkpoint: Checkpoint, config: Mapping[str, Any], global_batch: int, path: Path
) -> None:
    """Reject resuming ``checkpoint`` under options that differ from its run's."""
    saved, current = (_flatten(to_serializable(dict(c))) for c in (checkpoint.config, config))
    saved['global batch'], current['global batch'] = checkpoint.results.global_batch, global_batch
    if current.get('randomness.seed') is None:
        current['randomness.seed'] = saved.get('randomness.seed')
    for key in {**saved, **current}:
        is_fixed = any(f'{key}.'.startswith(f'{name}.') for name in _FIXED_OPTIONS)
        if is_fixed and key != 'scoring.every_step' and saved.get(key) != current.get(key):
            raise InputError(
                f'{path} is of another run: it has {key}={saved.get(key)!r}, not '
                f'{current.get(key)!r}, so restore that or choose another --work-dir.'
            )


def _flatten(value: Any, key: str = '') -> dict[str, Any]:
    if not isinstance(value, dict | list | tuple):
        return {key: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        k: v for name, item in items for k, v in _flatten(item, f'{key}.{name}'.lstrip('.')).items()
    }
