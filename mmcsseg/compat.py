"""Every workaround for mmengine, mmcv and mmseg, each with its reason."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmengine.config import Config
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.device import get_device
from mmengine.dist import init_dist
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.model.utils import _BatchNormXd
from mmengine.runner import BaseLoop, Runner
from mmengine.utils.dl_utils.parrots_wrapper import SyncBatchNorm
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_PACKAGE = Path(__file__).parent
# A wheel holds the configs inside the package; a checkout holds them beside it.
CONFIG_DIR = (_PACKAGE if (_PACKAGE / 'configs').is_dir() else _PACKAGE.parent) / 'configs'

# SyncBN is a subclass of mmengine's, which outside distributed runs it turns into a private one.
BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, SyncBatchNorm, _BatchNormXd)

# mmseg imports compiled operators that a pure-Python mmcv lacks. We use none of them.
warnings.filterwarnings('ignore', message='Fail to import ``MultiScaleDeformableAttention``')
# Every mmseg model and schedule warns of its own defaults.
warnings.filterwarnings('ignore', message='Default ``avg_non_ignore`` is False')
warnings.filterwarnings('ignore', message='``build_loss`` would be deprecated')
warnings.filterwarnings('ignore', message='The draw is False')
warnings.filterwarnings('ignore', message='For binary segmentation, we suggest')

# The maintained mmseg prints a line about an optional package of its publisher's when imported.
with redirect_stdout(io.StringIO()):
    import mmseg.datasets  # noqa: F401

# The maintained stack still looks for `mmseg::` configs under the old distribution's name.
MODULE2PACKAGE['mmseg'] = 'mmseg'

_get_mmengine_config_path = Config._get_cfg_path


def _get_config_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
    # mmengine's own lookup needs a model zoo index, and would give our configs a scope of their own.
    if cfg_path.startswith('mmcsseg::'):
        return str(CONFIG_DIR / cfg_path.removeprefix('mmcsseg::')), None
    return _get_mmengine_config_path(cfg_path, filename)


Config._get_cfg_path = staticmethod(_get_config_path)


def resolve_config_path(name: str) -> str:
    """Return the path of the file that a config name, such as ``mmseg::...``, refers to."""
    return _get_config_path(name, '')[0]


class ExtensibleRunner(Runner):
    """Public access to the state that a subclass with its own training loop needs."""

    @property
    def load_path(self) -> Any:
        """The config's ``load_from``, or None."""
        return self._load_from

    @property
    def should_resume(self) -> bool:
        """The config's ``resume``."""
        return self._resume

    def set_seed(self, seed: int | None) -> None:
        """Change ``seed`` without seeding any generator."""
        self._seed = seed

    def set_train_loop(self, loop: BaseLoop) -> None:
        """Set the loop from which hooks read ``iter`` and ``max_iters``."""
        self._train_loop = loop

    def log_environment(self) -> None:
        """Called in place of mmengine's dump of the environment and the config."""

    def _log_env(self, env_cfg: dict) -> None:
        self.log_environment()


def is_testing(runner: Runner) -> bool:
    """Whether ``runner`` has built its test loop. The public property would build it."""
    return isinstance(runner._test_loop, BaseLoop)


def take_over_loading(runner: Runner) -> None:
    """Build the test loop, and keep ``runner.test()`` from unpickling ``load_from`` itself."""
    runner._test_loop, runner._has_loaded = runner.test_loop, True


def is_normalizing(preprocessor: Any) -> bool:
    """Whether a ``SegDataPreProcessor`` has a mean and a standard deviation."""
    return preprocessor._enable_normalize


def replace_position_embedding(backbone: Any, function: Callable) -> None:
    """Replace the method of mmseg's ``VisionTransformer`` that adds the position embedding."""
    backbone._pos_embeding = function


def load_dataset_metainfo(dataset_class: Any, metainfo: Any) -> dict[str, Any]:
    """Return a dataset class's metainfo, updated by ``metainfo``, without listing its files."""
    return dataset_class._load_metainfo(metainfo)


def strip_scopes(value: Any) -> Any:
    """Return a config as plain data, without the ``_scope_`` marks that ``mmseg::`` bases leave."""
    if isinstance(value, Config | dict):
        return {key: strip_scopes(item) for key, item in value.items() if key != '_scope_'}
    if isinstance(value, list | tuple | range):
        items = [strip_scopes(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def wrap_in_ddp(model: nn.Module, find_unused_parameters: bool) -> nn.Module:
    """Wrap ``model`` in DDP. mmengine's own wrapping names a CUDA device even on a CPU."""
    on_gpu = next(model.parameters()).is_cuda
    return MMDistributedDataParallel(
        module=model,
        device_ids=[torch.cuda.current_device()] if on_gpu else None,
        broadcast_buffers=False,
        find_unused_parameters=find_unused_parameters,
    )


@contextmanager
def allow_batch_of_one(model: nn.Module) -> Iterator[None]:
    """After global pooling one image has no variance, so such a norm uses its running statistics."""

    def use_running_statistics(norm: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        if inputs[0].numel() == inputs[0].shape[1]:
            norm.eval()

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(use_running_statistics))
        yield


@contextmanager
def suppress_info_logs() -> Iterator[None]:
    """mmengine logs every parameter's settings when it builds an optimizer, and we build many."""
    logger = MMLogger.get_current_instance()

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING and 'requires_grad=False' not in str(record.msg)

    logger.addFilter(is_warning)
    try:
        yield
    finally:
        logger.removeFilter(is_warning)


def read_file_list(dataset: Any) -> None:
    """Call ``full_init`` without mmengine's garbage collection, which takes half a second every time."""
    with patch('mmengine.dataset.base_dataset.gc'):
        dataset.full_init()


@contextmanager
def disable_activation_checkpointing(model: nn.Module) -> Iterator[None]:
    """mmseg's ``with_cp`` uses the reentrant checkpoint, through which ``autograd.grad`` cannot go."""
    with ExitStack() as changes:
        for module in model.modules():
            if getattr(module, 'with_cp', False):
                changes.enter_context(patch.object(module, 'with_cp', False))
        yield


def get_amp_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype of ``--amp``: bfloat16 if it is native, else float16 on a GPU, else None."""
    if device.type == 'cuda':
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # Emulated bfloat16 is slower than float32, and torch has no public test for the native one.
    tests = ('_is_avx512_bf16_supported', '_is_amx_tile_supported')
    return torch.bfloat16 if any(getattr(torch.cpu, name, bool)() for name in tests) else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast to ``dtype`` unless it is None. mmengine's version accepts only CUDA's dtypes."""
    return torch.autocast(device.type, dtype, dtype is not None)


def get_input_divisor(model: Any) -> int:
    """Return the divisor of a model's input sides. mmseg's UNet states it only in an assertion."""
    padding = model.data_preprocessor.test_cfg or {}
    is_unet = hasattr(model.backbone, '_check_input_divisible')
    return padding.get('size_divisor') or (2 ** (model.backbone.num_stages - 1) if is_unet else 1)


def init_cpu_group(launcher: str) -> None:
    """Join the launcher's processes without a GPU; mmengine's set-up would select a CUDA device."""
    if launcher != 'none' and get_device() != 'cuda' and not torch.distributed.is_initialized():
        with patch('torch.cuda.set_device'), patch('torch.cuda.device_count', return_value=1):
            init_dist(launcher, backend='gloo')


def override_mmengine_device(device_type: str) -> AbstractContextManager:
    """Make ``get_device`` return ``device_type``. mmengine chooses once, when it is imported."""
    return patch('mmengine.device.utils.DEVICE', device_type)


@contextmanager
def close_log_files() -> Iterator[None]:
    """Close the log files of the runners built inside. mmengine keeps every logger open for good."""
    earlier_names = set(MMLogger._instance_dict)
    try:
        yield
    finally:
        for name in MMLogger._instance_dict.keys() - earlier_names:
            logger = MMLogger._instance_dict[name]
            for handler in [h for h in logger.handlers if isinstance(h, logging.FileHandler)]:
                logger.removeHandler(handler)
                handler.close()


def swaps_channels(preprocessor: Any) -> bool:
    """Whether a ``SegDataPreProcessor`` turns BGR into RGB. The two stacks name the flag differently."""
    names = ('channel_conversion', '_channel_conversion')
    return any(getattr(preprocessor, name, False) for name in names)
