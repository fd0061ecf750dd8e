"""Training from a config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from ..compat import close_log_files, strip_scopes
from ..engine import ContinualRunner
from ..engine.options import validate_config
from ..engine.runner.plain_runner import train_plain
from ..evaluation import Results
from ..utils.config_loading import ConfigSource, load_config
from ..utils.device import DeviceSource, use_device
from ..utils.errors import InputError


def train(
    config: ConfigSource,
    work_dir: str | Path | None = None,
    *,
    resume: bool = False,
    amp: bool = False,
    options: Mapping[str, Any] | None = None,
    launcher: str = 'none',
    device: DeviceSource = None,
) -> Results | None:
    """Train, evaluate and save every step of a config.

    Args:
        config: A config or its path. A plain mmseg config is trained by mmengine's runner.
        work_dir: By default the config's, or ``work_dirs/<config name>``.
        resume: Continue the run in ``work_dir``, if there is one.
        amp: Run the networks in half precision.
        options: Config overrides, such as ``{'scenario.steps': '10-1'}``.
        launcher: mmengine's distributed launcher.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The results of every step; None for a plain mmseg config.
    """
    run_config = prepare_config(config, work_dir, options, launcher)
    run_config.resume = resume or run_config.get('resume', False)
    if amp:
        run_config.optim_wrapper.type = 'AmpOptimWrapper'
    with use_device(device, launcher), close_log_files():
        runner_class = get_runner_class(run_config)
        if not issubclass(runner_class, ContinualRunner):
            train_plain(run_config, runner_class)
            return None
        runner = runner_class.from_cfg(run_config)
        runner.train()
        return runner.results


def prepare_config(
    source: ConfigSource,
    work_dir: str | Path | None,
    options: Mapping[str, Any] | None,
    launcher: str,
) -> Config:
    """Load and validate a config, and set its ``launcher`` and ``work_dir``."""
    config = load_config(source, options)
    validate_config(strip_scopes(config))
    config.launcher = launcher
    default = Path('work_dirs') / Path(config.filename or 'run').stem
    config.work_dir = str(work_dir or config.get('work_dir') or default)
    return config


def get_runner_class(config: Config) -> Any:
    """Return the class of ``config.runner_type``. A continual config defaults to ``ContinualRunner``."""
    if 'runner_type' not in config and ('scenario' in config or 'method' in config):
        config.runner_type = 'ContinualRunner'
    runner_type = config.get('runner_type', Runner)
    runner_class = RUNNERS.get(runner_type) if isinstance(runner_type, str) else runner_type
    if not isinstance(runner_class, type):
        raise InputError(f'runner_type is {runner_type!r}, which is not a registered runner.')
    return runner_class
