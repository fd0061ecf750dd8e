"""Compiling a network block by block.

Blocks of one shape share one graph, and so do the teachers and students of successive steps.
The classifier, which changes at every step, stays outside.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch._functorch.config
from torch import nn

from ..continual import Learner
from ..ops.backend import has_triton

# Compiling ResNet-101 saves about 15 ms an iteration, and takes an estimated two minutes.
_MIN_ITERATIONS_TO_COMPILE = 10_000


def get_compile_options(setting: Any, iterations: int, on_gpu: bool) -> dict[str, Any] | None:
    """Return the ``torch.compile`` arguments for the ``compile`` option, or None for eager mode.

    Args:
        setting: ``'auto'``, a bool, or those arguments.
        iterations: The number of iterations for which the compiled graphs would be used.
    """
    if setting == 'auto':
        setting = on_gpu and has_triton() and iterations >= _MIN_ITERATIONS_TO_COMPILE
    if isinstance(setting, Mapping):
        return {key: value for key, value in setting.items() if key != 'target'}
    return {} if setting else None


@contextmanager
def compile_blocks(
    learner: Learner, options: Mapping[str, Any] | None, fallback: bool = False
) -> Iterator[None]:
    """Run the backbone's blocks compiled, in the student and the teacher.

    Args:
        options: The arguments of ``torch.compile``, or None to stay eager.
        fallback: If a block fails to compile, log the error and run it eagerly.
    """
    if options is None:
        yield
        return
    networks = filter(None, (learner.model, learner.teacher))
    blocks = [
        b for n in networks for b in _find_blocks(n.backbone, 'backbone', learner.tapped_modules)
    ]
    for block in blocks:
        block.forward = torch.compile(block.forward, **{'dynamic': False, **options})  # type: ignore[method-assign]
    try:
        # All blocks of a class share one cache, with an entry per shape.
        with (
            torch._dynamo.config.patch(cache_size_limit=128, suppress_errors=fallback),
            _compile_backward_early(),
        ):
            yield
    finally:
        for block in blocks:
            del block.forward


def _compile_backward_early() -> AbstractContextManager:
    """An error while compiling inside ``backward()`` would be too late for the eager fallback."""
    config, name = torch._functorch.config, 'force_non_lazy_backward_lowering'
    return config.patch(name, True) if hasattr(config, name) else nullcontext()  # Not in torch 2.1.


def _find_blocks(module: nn.Module, name: str, tapped: list[str]) -> Iterator[nn.Module]:
    """Yield the outermost composite children of stages that contain no module in ``tapped``."""
    stage = (nn.Sequential, nn.ModuleList)
    for child_name, child in module.named_children():
        path = f'{name}.{child_name}'
        is_block = isinstance(module, stage) and not isinstance(child, stage) and child._modules
        if is_block and not any(tap.startswith(f'{path}.') for tap in tapped):
            yield child
        else:
            yield from _find_blocks(child, path, tapped)
