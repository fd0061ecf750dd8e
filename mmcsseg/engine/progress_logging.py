"""Logging of the losses, the speed and the remaining time during training."""

import time
from collections.abc import Mapping
from datetime import timedelta
from logging import Logger

import torch
from mmengine.dist import all_reduce
from mmengine.visualization import Visualizer
from torch import Tensor


class DivergedError(RuntimeError):
    """A loss or weight is no longer finite."""


class ProgressLogger:
    """Accumulates losses on the device, and copies them to the host only to log a line.

    Args:
        step_lengths: The number of iterations of each step that the run trains.
        interval: The number of iterations between log lines.
        logger, visualizer: Where the lines and the scalars are written.
    """

    def __init__(
        self, step_lengths: Mapping[int, int], interval: int, logger: Logger, visualizer: Visualizer
    ) -> None:
        self.step_lengths, self.interval = step_lengths, interval
        self.logger, self.visualizer = logger, visualizer
        self._pending: list[dict[str, Tensor]] = []
        self._start_time = time.perf_counter()

    def restart_clock(self) -> None:
        """Exclude the time until now from the measured speed."""
        self._start_time = time.perf_counter()

    def add_losses(self, losses: Mapping[str, Tensor]) -> None:
        """Record one iteration's losses."""
        self._pending.append({name: value.detach() for name, value in losses.items()})

    def log_losses(self, step: int, iteration: int, optimizer: torch.optim.Optimizer) -> None:
        """Log the mean losses since the last line; raise if they are not finite."""
        names, count = list(self._pending[0]), len(self._pending)
        columns = (torch.stack([entry[name] for entry in self._pending]) for name in names)
        means = torch.stack([column.float().mean() for column in columns])
        all_reduce(means, 'mean')
        losses = dict(zip(names, means.tolist(), strict=True))
        self._pending.clear()
        if not means.isfinite().all():
            raise DivergedError(
                f'The loss is not finite in step {step}, by iteration {iteration}: lower the learning '
                'rate. The checkpoints in the work directory are from before that.'
            )
        iter_time = (time.perf_counter() - self._start_time) / count
        self.restart_clock()
        step_remaining = self.step_lengths[step] - iteration
        run_remaining = step_remaining + sum(n for s, n in self.step_lengths.items() if s > step)
        step_eta = timedelta(seconds=round(step_remaining * iter_time))
        run_eta = timedelta(seconds=round(run_remaining * iter_time))
        lr = max(group['lr'] for group in optimizer.param_groups)
        self.logger.info(
            f'step {step}  iter {iteration}/{self.step_lengths[step]}  lr {lr:.1e}  '
            + ''.join(f'{name} {value:.4f}  ' for name, value in losses.items())
            + f'{iter_time:.3f} s/iter  left {step_eta}, in the run {run_eta}'
        )
        offset = sum(n for s, n in self.step_lengths.items() if s < step)
        scalars = {'continual_step': step, 'iter': iteration, 'lr': lr, 'time': iter_time, **losses}
        self.visualizer.add_scalars(scalars, step=offset + iteration)
