"""Caching module outputs, so that a model's first modules run once for several passes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .dummy_forward import run_dummy_forward


def find_outermost_modules(
    model: nn.Module,
    predicate: Callable[[Any], bool],
    forward: Callable[[Tensor], Any] | None = None,
) -> list[str]:
    """Return the names of the outermost modules whose outputs all satisfy ``predicate``.

    ``predicate`` is called as each output is produced in ``run_dummy_forward(model, forward)``.
    """
    matches: dict[str, bool] = {}

    def record_predicate(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        matches[name] = matches.get(name, True) and predicate(output)

    with ExitStack() as hooks:
        for name, module in list(model.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(partial(record_predicate, name)))
        run_dummy_forward(model, forward)
    names = [name for name, matched in matches.items() if matched]
    prefixes = tuple(f'{name}.' for name in names)
    return [name for name in names if not name.startswith(prefixes)]


class OutputCache:
    """Records the outputs of some modules in one forward pass, and replays them in later ones.

    Args:
        names: The names of the modules.
        copies: Store and return copies, in case the model modifies an output in place.
    """

    def __init__(self, names: Iterable[str], copies: bool) -> None:
        self.names = list(names)
        self.copies = copies
        self._outputs: dict[str, list[Any]] = defaultdict(list)

    def clear(self) -> None:
        """Release the outputs."""
        self._outputs.clear()

    @contextmanager
    def record_outputs(self, model: nn.Module) -> Iterator[None]:
        """Record the outputs of the single forward pass that ``model`` makes in this context."""

        def record_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            self._outputs[name].append(self._copy_output(output))

        self.clear()
        with ExitStack() as hooks:
            for name in self.names:
                hook = partial(record_output, name)
                hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
            yield

    def get_next_output(self, name: str, *_args: Any, **_kwargs: Any) -> Any:
        """Return the next recorded output of module ``name``, cycling after the last."""
        outputs = self._outputs[name]
        outputs.append(outputs.pop(0))
        return self._copy_output(outputs[-1])

    @contextmanager
    def replay_outputs(self, model: nn.Module) -> Iterator[None]:
        """Make the recorded modules of ``model`` return their cached outputs in this context."""
        modules = {name: model.get_submodule(name) for name in self.names}
        for name, module in modules.items():
            module.forward = partial(self.get_next_output, name)
        try:
            yield
        finally:
            for module in modules.values():
                del module.forward

    def _copy_output(self, output: Any) -> Any:
        return tree_map_only(Tensor, Tensor.clone if self.copies else lambda x: x, output)
