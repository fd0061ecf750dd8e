"""Timing a baseline and an optimized implementation, and comparing their results."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

DEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
ON_GPU = DEVICE.type == 'cuda'
HEADER = (
    '| Work | Baseline | Ours | Ratio | Peak GiB, baseline / ours | Largest difference |\n'
    '|---|--:|--:|--:|--:|--:|'
)


@dataclass
class Timing:
    """The median duration of a call, and the peak memory that it allocated."""

    seconds: float
    peak_bytes: int | None = None


def measure_call(
    function: Callable[[], object], min_seconds: float = 2.0, once: bool = False
) -> Timing:
    """Call ``function`` for ``min_seconds``. Shorter calls get a warm-up and at least 3 repeats."""
    gc.collect()
    initial_bytes = _reset_peak_memory()
    times = [_time_call(function)]
    if not once and (ON_GPU or times[0] < min_seconds):
        times.clear()
        while len(times) < 3 or (sum(times) < min_seconds and len(times) < 200):
            times.append(_time_call(function))
    return Timing(statistics.median(times), _get_peak_memory() - initial_bytes)


def format_row(
    name: str, baseline: Timing, optimized: Timing, difference: float | None = None
) -> str:
    """Format one row of the Markdown table."""
    peaks = (baseline.peak_bytes, optimized.peak_bytes)
    memory = ' / '.join('-' if peak is None else f'{peak / 2**30:.2f}' for peak in peaks)
    columns = [
        name,
        *(
            f'{1000 * t.seconds:.1f} ms' if t.seconds < 1 else f'{t.seconds:.2f} s'
            for t in (baseline, optimized)
        ),
        f'{baseline.seconds / optimized.seconds:.2f}x',
        memory,
        '-' if difference is None else f'{difference:.0e}',
    ]
    return f'| {" | ".join(columns)} |'


def compute_relative_difference(
    expected: list[Tensor], actual: list[Tensor], tolerance: float
) -> float:
    """Return the largest relative L2 distance between two results; raise above ``tolerance``."""
    pairs = zip(expected, actual, strict=True)
    difference = max(float((a.double() - b.double()).norm() / a.double().norm()) for a, b in pairs)
    if not difference <= tolerance:
        raise AssertionError(
            f'the two implementations differ by {difference:.1e}, more than {tolerance:.0e}'
        )
    return difference


def compare_implementations(
    name: str, functions: Iterable[Callable[[], list[Tensor]]], tolerance: float, min_seconds: float
) -> str:
    """Time the baseline and then the optimized function, compare their results and format a row."""
    timings, results = [], []

    def record_result(function: Callable[[], list[Tensor]]) -> None:
        results[-1].clear()  # The previous result must not count toward the peak memory.
        results[-1].extend(function())

    for function in functions:
        results.append([])
        timings.append(measure_call(partial(record_result, function), min_seconds))
    return format_row(name, *timings, compute_relative_difference(*results, tolerance))


def format_dtype(half_dtype: torch.dtype | None) -> str:
    """Return the name of an autocast dtype; None means float32."""
    return str(half_dtype or torch.float32).removeprefix('torch.')


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def _reset_peak_memory() -> int:
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that an earlier call freed would hide this one's.
    Path('/proc/self/clear_refs').write_text('5')
    return _get_peak_memory()


def _get_peak_memory() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r'VmHWM:\s*(\d+)', Path('/proc/self/status').read_text())[0])
