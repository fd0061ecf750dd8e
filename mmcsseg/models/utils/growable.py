"""The interface through which a head, or a segmentor with heads of its own, gains classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...ops import UNSEEN_LOGIT
from ...ops.conv_bn_fusion import create_conv_like
from ..losses.pixel_cross_entropy import PixelCrossEntropy

StateDict = Mapping[str, Tensor]


class Growable:
    """A mixin for a decode head or a segmentor whose outputs follow the classes of a scenario.

    Subclassing registers the type. A head with a ``conv_seg`` needs no mixin: it is wrapped in a
    :class:`ConvSegAdapter`. Every default means that the module has nothing of that kind.

    Attributes:
        has_linear_classifier: Whether the logits are a linear function of the head's features.
        training_modules: A segmentor's own submodules that prediction never runs.
        step_modules: A segmentor's own submodules that only later steps add.
        step_arguments: A segmentor's constructor arguments that only later steps use. With them
            it is an ``EncoderDecoder`` during step 0.
        required_method: The shipped method by which ``learn`` must add classes, if not its default.
    """

    has_linear_classifier: ClassVar[bool] = False
    training_modules: ClassVar[tuple[str, ...]] = ()
    step_modules: ClassVar[tuple[str, ...]] = ()
    step_arguments: ClassVar[tuple[str, ...]] = ()
    required_method: ClassVar[str | None] = None
    implementations: ClassVar[list[type['Growable']]] = []

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        Growable.implementations.append(cls)

    def resize_classes(self, num_classes: int) -> None:
        """Resize to ``num_classes`` outputs. Added ones come last, and the others keep their values."""

    @staticmethod
    def reorder_state(state: StateDict, indices: Sequence[int]) -> dict[str, Tensor]:
        """Reorder the outputs in a segmentor's state dict, which may not be of this type.

        Args:
            state: The whole state dict.
            indices: For each new output, its current index, or the current number of outputs for
                a class that is not learned yet and must never be predicted. See :func:`select_rows`.

        Returns:
            The entries that change.
        """
        return {}

    @staticmethod
    def find_learned_outputs(state: StateDict) -> Tensor | None:
        """Whether each output has learned a class; None if the decode head is of another type."""
        return None

    def resize_to_state_dict(self, state: StateDict, prefix: str) -> None:
        """Add or remove submodules, so that the entries of ``state`` under ``prefix`` load."""

    def check_method(self, capabilities: set[str]) -> None:
        """Raise ``InputError`` if a method that provides ``capabilities`` cannot train the module."""

    def prepare_training(self) -> None:
        """Called before each step's optimizer is built."""

    def get_classifier(self) -> nn.Conv2d | None:
        """Return the 1x1 convolution with one row per class that later steps train."""
        return None

    def get_new_layers(self) -> dict[nn.Module, int]:
        """Return the layers that learn a step's classes from scratch, each with its input width."""
        classifier = self.get_classifier()
        return {} if classifier is None else {classifier: classifier.in_channels}

    def register_feature_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """Call ``hook`` with the (B, C, h, w) input of a head's classifier, before dropout."""
        raise NotImplementedError(f"{type(self).__name__} does not provide the 'features' tap.")

    def compute_extra_losses(
        self, features: Any, cross_entropy: PixelCrossEntropy
    ) -> dict[str, Tensor]:
        """Return the losses of additional supervised outputs.

        Args:
            features: The input of the decode head.
            cross_entropy: The main logits, and the labels after the method's label handling.
        """
        return {}


class ConvSegAdapter(Growable):
    """Makes any module with a ``conv_seg`` classifier growable."""

    has_linear_classifier = True

    def __init__(self, head: Any) -> None:
        self.head = head

    @torch.no_grad()
    def resize_classes(self, num_classes: int) -> None:
        """Added rows get PyTorch's default random values."""
        old = self.head.conv_seg
        new: Any = nn.Conv2d(old.in_channels, num_classes, old.kernel_size).to(old.weight)
        kept = min(num_classes, old.out_channels)
        new.weight[:kept], new.bias[:kept] = old.weight[:kept], old.bias[:kept]
        self.head.conv_seg = create_conv_like(old, new.weight, new.bias)
        self.head.num_classes = self.head.out_channels = num_classes

    @staticmethod
    def reorder_state(state: StateDict, indices: Sequence[int]) -> dict[str, Tensor]:
        return {
            key: select_rows(value, indices, UNSEEN_LOGIT if key.endswith('bias') else 0)
            for key, value in state.items()
            if key.endswith(('.conv_seg.weight', '.conv_seg.bias'))
        }

    @staticmethod
    def find_learned_outputs(state: StateDict) -> Tensor | None:
        bias = state.get('decode_head.conv_seg.bias')
        return None if bias is None else bias > UNSEEN_LOGIT / 2

    def get_classifier(self) -> nn.Conv2d:
        return self.head.conv_seg

    def register_feature_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        module: nn.Module = self.head.dropout or self.head.conv_seg
        return module.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))


def select_rows(rows: Tensor, indices: Sequence[int], fill_value: float) -> Tensor:
    """Return ``rows[indices]``, where the index ``len(rows)`` selects a row of ``fill_value``."""
    return torch.cat([rows, torch.full_like(rows[:1], fill_value)])[list(indices)]


def as_growable(head: nn.Module) -> Growable:
    """Return ``head`` itself if it implements the interface, and otherwise its adapter."""
    return head if isinstance(head, Growable) else ConvSegAdapter(head)
