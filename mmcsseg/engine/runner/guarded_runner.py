"""mmengine's ``Runner``, on the selected device and without its unguarded writes."""

import itertools
from typing import Any

from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.runner import Runner
from torch import nn

from ...compat import init_cpu_group, wrap_in_ddp
from ...evaluation.writers import guard_visualizer
from ...utils.device import select_device
from ...utils.validation import convert_errors

_RUN_NUMBERS = itertools.count()


class GuardedRunner(Runner):
    """Runs a plain mmseg config, and is the base of the continual runner.

    Attributes:
        device: The device of the model.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Loggers and visualizers are global by name, and one process may hold several runs.
        name = f'mmcsseg{next(_RUN_NUMBERS)}'
        kwargs['experiment_name'] = kwargs.get('experiment_name') or name
        if isinstance(kwargs.get('visualizer'), dict):
            kwargs['visualizer'] = {**guard_visualizer(kwargs['visualizer']), 'name': name}
        self.device = select_device()
        with convert_errors('The runner cannot be built from the config'):
            super().__init__(*args, **kwargs)

    def setup_env(self, env_cfg: dict) -> None:
        init_cpu_group(self.launcher)
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        # Runs that start in the same second share a log file.
        return super().build_logger(*args, **{'file_mode': 'a', **kwargs})

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and self.device.type == 'cpu':
            find_unused = self.cfg.get('find_unused_parameters', False)
            return wrap_in_ddp(revert_sync_batchnorm(model), find_unused)
        return super().wrap_model(model_wrapper_cfg, model)

    def dump_config(self) -> None:
        """Write nothing: the file may be the user's config, or that of another run."""
