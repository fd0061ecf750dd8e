"""Finding and replacing submodules by name."""

from fnmatch import fnmatchcase

from torch import nn

from ...utils.errors import InputError


def match_modules(model: nn.Module, pattern: str, setting: str) -> list[str]:
    """Return the module names that match a glob ``pattern``; with none, name ``setting`` in an error."""
    names = [name for name, _ in model.named_modules() if fnmatchcase(name, pattern)]
    if not names:
        available = [name for name, _ in model.named_modules() if name.count('.') == 1]
        raise InputError(
            f'{setting} names {pattern!r}, which matches no module; '
            f'the model has {", ".join(available[:24])}.'
        )
    return names


def replace_module(model: nn.Module, name: str, module: nn.Module) -> None:
    """Replace the submodule ``name`` of ``model`` with ``module``."""
    parent, _, child = name.rpartition('.')
    setattr(model.get_submodule(parent), child, module)
