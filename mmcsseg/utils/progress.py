"""Progress logging for long loops."""

import time
from collections.abc import Iterator
from datetime import timedelta
from logging import Logger
from typing import Any

_LOG_INTERVAL_SECONDS = 10


def log_progress(loader: Any, logger: Logger, label: str) -> Iterator[Any]:
    """Yield the items of the sized ``loader``, and periodically log ``label``, the count and the ETA."""
    start_time = last_log_time = time.monotonic()
    for completed_count, item in enumerate(loader, 1):
        yield item
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            seconds = (last_log_time - start_time) * (len(loader) / completed_count - 1)
            eta = timedelta(seconds=round(seconds))
            logger.info(f'{label} {completed_count}/{len(loader)}  left {eta}')
