"""Stopping on SIGTERM or Ctrl-C, at a point from which the run can resume."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Interrupted(KeyboardInterrupt):
    """The run has stopped because of a signal."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class SignalHandler:
    """Raises :class:`Interrupted` on SIGTERM or SIGINT: immediately, or after a checkpoint is saved."""

    def __init__(self, message: str) -> None:
        self.message = message
        self._received = 0
        self._is_deferred = False
        # On the host, so that asking the other processes never waits for a GPU.
        is_distributed = distributed.is_initialized()
        self._group: Any = distributed.new_group(backend='gloo') if is_distributed else None

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handle the signals inside this context. Does nothing outside the main thread."""
        is_main = threading.current_thread() is threading.main_thread()
        previous_handlers = {
            n: signal.signal(n, self._handle_signal) for n in (_SIGNALS if is_main else ())
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer a signal until this context exits. A second Ctrl-C is not deferred."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        if self.is_pending():
            raise Interrupted(self._received, self.message)

    def is_pending(self) -> bool:
        """Return whether any process has received a signal. All processes must call it together."""
        if self._group is None:
            return bool(self._received)
        signal_number = torch.tensor(self._received)
        distributed.all_reduce(signal_number, distributed.ReduceOp.MAX, self._group)
        self._received = max(self._received, int(signal_number))
        return bool(signal_number)

    def _handle_signal(self, signal_number: int, _frame: Any) -> None:
        # torchrun repeats a terminal's Ctrl-C, so there a second SIGINT is not the user's.
        is_repeated = self._received == signal_number == signal.SIGINT and self._group is None
        self._received = signal_number
        if is_repeated or not self._is_deferred:
            raise Interrupted(signal_number, self.message)


def ignore_worker_signals(_worker: int) -> None:
    """Make a loader worker ignore job-wide signals, since its exit would abort the checkpoint save.

    A SIGTERM from the parent must still end it, since the parent joins its workers on exit.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, 'sigwaitinfo'):
        return

    def exit_on_parent_sigterm() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_on_parent_sigterm, daemon=True).start()
