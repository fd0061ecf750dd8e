"""Growing and reordering the classes of a whole segmentor, through :class:`Growable`."""

from collections.abc import Sequence
from typing import Any

from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...ops import IGNORE
from ...utils.errors import InputError
from ..losses.pixel_cross_entropy import is_cross_entropy
from .growable import ConvSegAdapter, Growable, StateDict, as_growable


def get_heads(model: nn.Module) -> dict[str, Any]:
    """Return the decode head and then the auxiliary heads, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, BaseDecodeHead) and name.startswith(('decode_head', 'auxiliary_head'))
    }


def get_growables(model: Any, auxiliary: bool = False) -> list[Growable]:
    """Return the decode head, the auxiliary heads if requested, and the segmentor if it is growable too."""
    selected = get_heads(model).values() if auxiliary else [model.decode_head]
    return [*map(as_growable, selected), *([model] if isinstance(model, Growable) else [])]


def get_growable_type(config: dict[str, Any]) -> type[Growable]:
    """Return the implementation for the head or segmentor that ``config`` describes."""
    cls = MODELS.get(config['type']) if isinstance(config['type'], str) else config['type']
    return cls if isinstance(cls, type) and issubclass(cls, Growable) else ConvSegAdapter


def get_training_modules() -> tuple[str, ...]:
    """Return the names of the submodules, in any segmentor, that prediction never runs."""
    return 'auxiliary_head', *(n for cls in Growable.implementations for n in cls.training_modules)


def get_step_modules() -> tuple[str, ...]:
    """Return the names of the submodules, in any segmentor, that later steps add."""
    return tuple(name for cls in Growable.implementations for name in cls.step_modules)


def get_trained_classifiers(model: nn.Module) -> list[Any]:
    """Return the linear classifiers that later steps train."""
    return list(filter(None, (growable.get_classifier() for growable in get_growables(model))))


def get_new_layers(model: nn.Module) -> dict[nn.Module, int]:
    """Return the layers that learn a step's classes from scratch, each with its input width."""
    return {k: v for growable in get_growables(model) for k, v in growable.get_new_layers().items()}


def get_linear_classifier(model: Any, part: str = 'This method') -> Any:
    """Return the decode head's linear classifier, or raise an ``InputError`` that names ``part``."""
    classifier = as_growable(model.decode_head).get_classifier()
    if classifier is None:
        raise InputError(
            f'{part} needs a linear classifier, which {type(model.decode_head).__name__} lacks: '
            'use another method.'
        )
    return classifier


def check_can_grow(model: nn.Module, num_classes: int) -> None:
    """Raise ``InputError`` for any setting of ``model`` that prevents adding classes."""
    if (
        not isinstance(model, EncoderDecoder)
        or type(model).loss is not EncoderDecoder.loss
        or not isinstance(model.decode_head, BaseDecodeHead)
    ):
        raise InputError(f'model.type must be EncoderDecoder, not {type(model).__name__}.')
    for name, head in get_heads(model).items():
        if problem := _find_unsupported_setting(head, num_classes):
            raise InputError(f'model.{name} ({type(head).__name__}) {problem}.')


def has_own_outputs(head: BaseDecodeHead) -> bool:
    """Whether a head trains or predicts on anything but one map of logits."""
    return any(
        getattr(type(head), method) is not getattr(BaseDecodeHead, method)
        for method in ('loss', 'loss_by_feat', 'predict')
    )


def _find_unsupported_setting(head: Any, num_classes: int) -> str | None:
    has_classifier = isinstance(getattr(head, 'conv_seg', None), nn.Conv2d)
    if not (has_classifier or isinstance(head, Growable)):
        return 'has no conv_seg classifier and is not Growable: choose another head'
    if has_own_outputs(head):
        extra = [n for n, _ in head.named_children() if 'seg' in n and n != 'conv_seg']
        return (
            f'has supervised outputs of its own ({", ".join(extra) or "see its loss"}), which '
            'would learn that old classes are background: choose another head'
        )
    if head.out_channels != head.num_classes:
        return 'has out_channels=1, which cannot gain a class: remove out_channels'
    if head.num_classes != num_classes:
        return (
            f'has num_classes={head.num_classes}, but the data has {num_classes} classes: '
            f'set num_classes={num_classes}'
        )
    if head.sampler is not None:
        return (
            'has a pixel sampler, which cannot distinguish old from new classes: set sampler=None'
        )
    losses = head.loss_decode if isinstance(head.loss_decode, nn.ModuleList) else [head.loss_decode]
    if any(getattr(loss, 'class_weight', None) is not None for loss in losses):
        return 'has a class_weight, which does not follow the order of learning: remove it'
    if len(losses) != 1 or not is_cross_entropy(losses[0]):
        return (
            f'has loss_decode {" + ".join(type(loss).__name__ for loss in losses)}, but steps '
            'train with one softmax CrossEntropyLoss or HardPixelLoss: set loss_decode to that'
        )
    if head.ignore_index != IGNORE:
        return f'has ignore_index={head.ignore_index}: set it to 255'
    return None


def resize_classifiers(model: Any, num_classes: int) -> None:
    """Give every head ``num_classes`` outputs."""
    for growable in get_growables(model, auxiliary=True):
        growable.resize_classes(num_classes)
    model.num_classes = model.out_channels = num_classes


def resize_to_state_dict(model: nn.Module, state: StateDict) -> None:
    """Add or remove the submodules of later steps, so that ``state`` loads."""
    for name, module in [(n, m) for n, m in model.named_modules() if isinstance(m, Growable)]:
        module.resize_to_state_dict(state, f'{name}.'.lstrip('.'))


def reorder_classes(
    state: StateDict, current: Sequence[str], target: Sequence[str]
) -> dict[str, Tensor]:
    """Return ``state``, whose outputs are the classes ``current``, with the outputs ``target``."""
    indices = [current.index(name) if name in current else len(current) for name in target]
    changes = (cls.reorder_state(state, indices) for cls in Growable.implementations)
    return {**state, **{key: value for change in changes for key, value in change.items()}}


def find_learned_outputs(state: StateDict) -> Tensor | None:
    """For each output of a state dict's decode head, whether it has learned a class."""
    results = (cls.find_learned_outputs(state) for cls in Growable.implementations)
    return next((result for result in results if result is not None), None)


def reset_class_dependent_weights(model: nn.Module, state: StateDict) -> dict[str, Tensor]:
    """Return ``state`` with ``model``'s values for the entries that depend on the classes."""
    names = [name for name, head in get_heads(model).items() if isinstance(head, Growable)]
    prefixes = tuple(f'{name}.' for name in (*names, *get_step_modules()))

    def depends_on_classes(key: str) -> bool:
        return '.conv_seg.' in key or key.startswith(prefixes)

    initial = {key: value for key, value in model.state_dict().items() if depends_on_classes(key)}
    return {key: value for key, value in state.items() if not depends_on_classes(key)} | initial
