"""The length and the learning rate schedule of each step."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS

from ...utils.errors import InputError
from ...utils.validation import NonNegativeFloat, NonNegativeInt, PositiveInt, convert_errors

_LENGTH_KEYS = ('max_iters', 'max_epochs')


@dataclass(frozen=True)
class StepSchedule:
    """The options of a config's ``later_steps``. Step 0 follows mmseg's own options.

    Attributes:
        max_iters: A fixed number of iterations, which overrides ``max_epochs`` and ``min_iters``.
        max_epochs: The number of epochs.
        min_iters: The minimum number of iterations.
        optimizer: A replacement for step 0's optimizer, whose ``paramwise_cfg`` is then ignored.
        lr_mult: A factor on the optimizer's learning rate.
        classifier_lr: The classifier's own learning rate, or ``'auto'`` to derive it from the
            classifier's width and the optimizer.
        param_scheduler: As in mmseg. A scheduler without an ``end`` spans the step.
    """

    max_iters: PositiveInt | None = None
    max_epochs: PositiveInt = 30
    min_iters: NonNegativeInt = 1
    optimizer: Mapping[str, Any] | None = None
    lr_mult: NonNegativeFloat = 1.0
    classifier_lr: NonNegativeFloat | Literal['auto'] | None = None
    param_scheduler: dict | Sequence[dict] | None = (
        {'type': 'PolyLR', 'power': 0.9, 'by_epoch': False},
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any], step: int) -> 'StepSchedule':
        """Return the schedule of ``step`` under a whole ``config``."""
        if step == 0:
            length = {k: v for k, v in config['train_cfg'].items() if k in _LENGTH_KEYS}
            return cls(**length, param_scheduler=config.get('param_scheduler'))
        return cls(**config.get('later_steps') or {})

    def __post_init__(self) -> None:
        for scheduler in self.schedulers:
            if scheduler.get('by_epoch', True) and not scheduler.get('convert_to_iter_based'):
                raise InputError(
                    f'Steps count iterations, so the param_scheduler {scheduler.get("type")} needs '
                    'by_epoch=False or convert_to_iter_based=True.'
                )

    @property
    def schedulers(self) -> list[dict]:
        """The scheduler configs, as a list."""
        configs = self.param_scheduler or []
        return [configs] if isinstance(configs, dict) else list(configs)

    def count_iterations(self, epoch_length: int) -> int:
        """Return the step's number of iterations, given the batches in one epoch."""
        return self.max_iters or max(self.min_iters, self.max_epochs * epoch_length)

    def build_schedulers(
        self, optimizer: OptimWrapper, epoch_length: int, completed_iterations: int
    ) -> list[Any]:
        """Build the step's schedulers, advanced by ``completed_iterations``."""
        length, schedulers = self.count_iterations(epoch_length), []
        for config in self.schedulers:
            end = length / epoch_length if config.get('convert_to_iter_based') else length
            defaults = {'optimizer': optimizer, 'epoch_length': epoch_length, 'end': end}
            with convert_errors(f'The param_scheduler {config!r} is invalid'):
                schedulers.append(PARAM_SCHEDULERS.build(config, default_args=defaults))
        with warnings.catch_warnings():
            warnings.filterwarnings('ignore', message='Detected call of `scheduler.step')
            for _ in range(completed_iterations):
                for scheduler in schedulers:
                    scheduler.step()
        return schedulers
