"""Finding a model's conv + norm pairs, and replacing them with RC blocks or single convolutions."""

import copy
from collections.abc import Collection, Sequence
from contextlib import ExitStack

import torch
from mmcv.cnn import Conv2d as MMCVConv2d
from torch import Tensor, nn

from ...ops.conv_bn_fusion import create_conv_like, fold_norm
from ...utils.errors import InputError
from ..layers.rc_conv import RCConv, check_norm, is_plain_batch_norm
from .dummy_forward import run_dummy_forward
from .module_replacement import match_modules, replace_module


def find_conv_norm_pairs(model: nn.Module) -> dict[str, str]:
    """Map each plain convolution to the sibling norm that takes its output.

    Names and definition order are unreliable, so the data flow is traced in a dummy forward pass.
    """
    outputs: list[tuple[str, Tensor]] = []
    pairs: dict[str, str] = {}
    names = {module: name for name, module in model.named_modules()}

    def record_pair(module: nn.Module, inputs: tuple, output: Tensor) -> None:
        name = names[module]
        if isinstance(module, nn.Conv2d):
            outputs[:] = [(name, output)]
        elif outputs and inputs[0] is outputs[0][1]:
            conv_name = outputs[0][0]
            if name.rpartition('.')[0] == conv_name.rpartition('.')[0]:
                pairs[conv_name] = name

    with ExitStack() as hooks:
        for module in names:
            if type(module) in (nn.Conv2d, MMCVConv2d) or _is_norm(module):
                hooks.enter_context(module.register_forward_hook(record_pair))
        run_dummy_forward(model)
    return pairs


def find_rc_pairs(model: nn.Module, patterns: Sequence[str]) -> dict[str, str]:
    """Return the conv + norm pairs at or under ``patterns``; each must support an RC block."""
    pairs, selected = find_conv_norm_pairs(model), {}
    for pattern in patterns:
        roots = tuple(f'{name}.' for name in match_modules(model, pattern, 'rc_blocks.modules'))
        matches = {conv: norm for conv, norm in pairs.items() if f'{conv}.'.startswith(roots)}
        if not matches:
            modules = (module for name, module in model.named_modules() if name.startswith(roots))
            norms = {type(module).__name__ for module in modules if _is_norm(module)}
            raise InputError(
                f'rc_blocks.modules names {pattern!r}, which holds no convolution followed by BN '
                f'or SyncBN (its norms: {", ".join(sorted(norms)) or "none"}): name other '
                'modules, or set method.rc_blocks=None.'
            )
        selected.update(matches)
    for norm in selected.values():
        check_norm(model.get_submodule(norm), norm)
    return selected


def insert_rc_blocks(model: nn.Module, pairs: dict[str, str], drop_path: bool) -> dict[str, RCConv]:
    """Replace each conv + norm pair with an RC block, and return the blocks by convolution name."""
    blocks = {}
    for conv_name, norm_name in pairs.items():
        conv, norm = _get_pair(model, conv_name, norm_name)
        blocks[conv_name] = RCConv.from_pair(conv, norm, drop_path)
        replace_module(model, conv_name, blocks[conv_name])
        replace_module(model, norm_name, nn.Identity())
    return blocks


def fold_rc_blocks(model: nn.Module) -> nn.Module:
    """Replace each RC block with its equivalent convolution, in place, and return ``model``."""
    for name, module in list(model.named_modules()):
        if isinstance(module, RCConv):
            replace_module(model, name, module.fold())
    return model


def copy_and_fold(model: nn.Module, keep: Collection[str] = ()) -> nn.Module:
    """Return a frozen copy for inference, with one convolution per RC block and per conv + BN pair.

    Args:
        model: The model to copy.
        keep: The names of convolutions whose output is needed, and which are not folded.
    """
    unfolded = fold_rc_blocks(copy.deepcopy(model))
    unfolded.eval()
    folded = copy.deepcopy(unfolded)
    pairs = find_conv_norm_pairs(folded)
    for conv_name, norm_name in pairs.items():
        conv, norm = _get_pair(folded, conv_name, norm_name)
        if is_plain_batch_norm(norm) and conv_name not in keep:
            replace_module(folded, conv_name, create_conv_like(conv, *fold_norm(conv, norm)))
            replace_module(folded, norm_name, nn.Identity())
    # A model that uses a convolution's output a second time, or shares a norm, must keep its norms.
    if pairs and not _outputs_match(run_dummy_forward(unfolded), run_dummy_forward(folded)):
        folded = unfolded
    folded.eval()
    return folded.requires_grad_(False)


def _outputs_match(expected: Tensor, actual: Tensor) -> bool:
    max_std = expected.std(dim=(2, 3)).max()
    return bool(torch.allclose(actual, expected, rtol=1e-5, atol=1e-2 * float(max_std) + 1e-6))


def _get_pair(model: nn.Module, conv: str, norm: str) -> tuple:
    return model.get_submodule(conv), model.get_submodule(norm)


def _is_norm(module: nn.Module) -> bool:
    return 'Norm' in type(module).__name__
