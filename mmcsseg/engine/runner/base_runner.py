"""mmengine's ``Runner``, without the setup that is too early or too slow for a run of many steps."""

import os
import platform
from typing import Any

import mmcv
import mmengine
import mmseg
import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from torch import nn

from ...compat import ExtensibleRunner, strip_scopes
from ...utils.config_writing import list_config_files
from ...version import __version__
from ..options import validate_config
from .guarded_runner import GuardedRunner


def get_versions() -> dict[str, str]:
    """Return the versions of Python and the packages that results depend on."""
    versions = {m.__name__: str(m.__version__) for m in (mmseg, mmengine, mmcv, torch)}
    return {'mmcsseg': __version__, **versions, 'python': platform.python_version()}


class BaseContinualRunner(GuardedRunner, ExtensibleRunner):
    """Sets up the environment, logger, hooks and mmseg model, and leaves the rest to a subclass.

    Attributes:
        config: The config, as plain data.
        config_files: The files that the config was read from.
        log_interval, save_interval: In iterations, from the config's ``default_hooks``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Without a config the base class does not format it three times over.
        config = kwargs.pop('cfg', None) or {}
        self.config: dict[str, Any] = strip_scopes(config)
        self.config_files = list_config_files(config) if isinstance(config, Config) else []
        validate_config(self.config)
        hooks = kwargs.get('default_hooks') or {}
        self.log_interval: int = (hooks.get('logger') or {}).get('interval', 50)
        checkpoint_hook = hooks.get('checkpoint') or {}
        is_by_epoch = checkpoint_hook.get('by_epoch', True)
        self.save_interval: int = 1000 if is_by_epoch else checkpoint_hook.get('interval', -1)
        super().__init__(*args, **kwargs)
        self.cfg = Config(self.config)

    def setup_env(self, env_cfg: dict) -> None:
        if (self.config.get('randomness') or {}).get('deterministic'):
            os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')  # For deterministic cuBLAS.
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        """Only move the model: DDP has to wait until a step has changed its parameters."""
        model = model.to(self.device)
        if not (self.distributed and self.device.type == 'cuda'):
            return revert_sync_batchnorm(model)
        sync_bn = self.config.get('sync_bn')
        return model if sync_bn is None else convert_sync_batchnorm(model, sync_bn)

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        """Omit the logging and checkpoint hooks, which ignore steps and copy every loss to the host."""
        hooks = hooks or {}
        unused = ('runtime_info', 'timer', 'sampler_seed', 'logger', 'checkpoint')
        kept = {name: hook for name, hook in hooks.items() if hook is not None}
        super().register_default_hooks({**kept, **dict.fromkeys(unused)})

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        # The base class lists every hook at every point, which fills two screens.
        logger.addFilter(lambda record: not str(record.msg).startswith('Hooks will be executed'))
        return logger

    def log_environment(self) -> None:
        versions = ', '.join(f'{name} {version}' for name, version in get_versions().items())
        self.logger.info(f'{versions}; device {self.device} x {self.world_size}')
