"""The StructToken head (Lin et al., https://arxiv.org/abs/2203.12612), which can add classes."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...ops import UNSEEN_LOGIT
from ...ops.precomputed_gradient import get_accumulation_dtype
from ...utils.errors import InputError
from ...utils.validation import Fraction, NonNegativeInt, Pair, PositiveInt
from ..layers.struct_token import TokenDecoder
from ..utils.growable import Growable, StateDict, select_rows

VARIANTS = ('cse', 'sse', 'pwe')
# Layer norms run across the tokens, so a step that adds one class needs extra tokens.
_EXTRA_TOKENS = 16
_INITIAL_ODDS = 0.01


class AddedClassDecoder(nn.Module):
    """A small decoder that predicts the log-odds of one step's classes against all older ones."""

    def __init__(self, num_classes: int, **decoder: Any) -> None:
        super().__init__()
        self.decoder = TokenDecoder(num_tokens=num_classes + _EXTRA_TOKENS, **decoder)
        self.readout = nn.Linear(num_classes + _EXTRA_TOKENS, num_classes)
        nn.init.zeros_(self.readout.weight)
        nn.init.constant_(self.readout.bias, math.log(_INITIAL_ODDS / num_classes))

    def forward(self, features: Tensor, old_logits: Tensor) -> Tensor:
        return old_logits.logsumexp(3, keepdim=True) + self.readout(self.decoder(features))


@MODELS.register_module()
class StructTokenHead(BaseDecodeHead, Growable):
    """Refines one learned map per class with the image features to produce that class's logits.

    It always uses layer norms and GELU.

    Args:
        in_channels: The number of input channels.
        channels: The number of channels to which the features are projected.
        variant: ``'cse'`` (cross-slice), ``'sse'`` (self-slice) or ``'pwe'`` (point-wise).
        token_size: The (h, w) of the feature map in training. For other sizes the tokens are resized.
        num_blocks: The number of decoder blocks.
        mlp_ratio: The expansion ratio of the feed-forward layers.
        drop_path_rate: The drop-path rate of the last block; it rises linearly from 0 in the first.
        added_channels: ``channels`` of the decoder that each later step adds.
        added_blocks: ``num_blocks`` of the decoder that each later step adds.
        class_groups: The number of classes that each step added. It is only needed to fine-tune a
            continual run's checkpoint with mmseg's runner.
        **kwargs: As for mmseg's ``BaseDecodeHead``. ``dropout_ratio`` defaults to 0.

    Attributes:
        order: In a continual run, each output's index among the decoders' concatenated logits, or
            -1 if its class is not learned yet.
    """

    order: Tensor | None
    num_classes: int
    out_channels: int

    def __init__(
        self,
        in_channels: int | Sequence[int],
        channels: PositiveInt,
        *,
        variant: str = 'pwe',
        token_size: PositiveInt | Pair[PositiveInt] = (32, 32),
        num_blocks: PositiveInt = 4,
        mlp_ratio: PositiveInt = 4,
        drop_path_rate: Fraction = 0.1,
        added_channels: PositiveInt = 128,
        added_blocks: NonNegativeInt = 1,
        class_groups: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, channels, **{'dropout_ratio': 0, 'init_cfg': None, **kwargs})
        del self.conv_seg
        if variant not in VARIANTS:
            raise InputError(f"StructTokenHead's variant is one of {VARIANTS}, not {variant!r}.")
        if not isinstance(self.in_channels, int):
            raise InputError("StructTokenHead takes one map: use input_transform='resize_concat'.")
        if (self.norm_cfg or {}).get('type', 'LN') != 'LN':
            warnings.warn('StructTokenHead always uses layer norms: remove norm_cfg.', stacklevel=2)
        self._decoder_args: dict[str, Any] = {
            'in_channels': self.in_channels,
            'channels': channels,
            'variant': variant,
            'token_size': (token_size,) * 2 if isinstance(token_size, int) else tuple(token_size),
            'num_blocks': num_blocks,
            'mlp_ratio': mlp_ratio,
            'drop_path_rate': drop_path_rate,
        }
        self._added_args = {
            **self._decoder_args,
            'channels': added_channels,
            'num_blocks': added_blocks,
        }
        self.decoder = self._build_base_decoder(self.out_channels)
        self.added = nn.ModuleList()
        self.register_buffer('order', None)
        if class_groups:
            self._set_groups(list(class_groups))
            order = torch.arange(self.num_classes)
            self.order = order.masked_fill(order >= sum(class_groups), -1)
        self._is_rebuilt = False

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if self.training and self._is_rebuilt:
            raise InputError(
                'Loading the checkpoint replaced parameters of StructTokenHead, which an optimizer '
                f'built before would never train: set decode_head.class_groups={self._get_groups()}.'
            )
        features = self._transform_inputs(inputs)
        features = features if self.dropout is None else self.dropout(features)
        features = features.permute(0, 2, 3, 1)
        logits = self.decoder(features)
        if self.order is not None:
            logits = logits.to(get_accumulation_dtype(logits))
            for added in self.added:
                logits = torch.cat([logits, added(features, logits)], 3)
            unseen = torch.full_like(logits[..., :1], UNSEEN_LOGIT)
            logits = torch.cat([unseen, logits], 3).index_select(3, self.order + 1)
        return logits.permute(0, 3, 1, 2)

    def resize_classes(self, num_classes: int) -> None:
        """Add outputs without changing the existing ones; with fewer outputs, reinitialize the head.

        Every norm runs across the classes, so new classes need a separate decoder.
        """
        groups, added_count = self._get_groups(), num_classes - self.num_classes
        device = self.decoder.tokens.device
        order = torch.arange(self.num_classes, device=device) if self.order is None else self.order
        if added_count < 0:
            self._set_groups([num_classes])
            order = torch.arange(num_classes, device=device)
        elif added_count:
            self._set_groups([*groups, added_count])
            order = torch.cat([order, sum(groups) + torch.arange(added_count, device=device)])
        self.order, self.num_classes, self.out_channels = order, num_classes, num_classes

    @staticmethod
    def reorder_state(state: StateDict, indices: Sequence[int]) -> dict[str, Tensor]:
        orders = {
            key.removesuffix('decoder.tokens') + 'order': torch.arange(x.shape[1], device=x.device)
            for key, x in state.items()
            if key.endswith('.decoder.tokens') and '.added.' not in key
        }
        return {key: select_rows(state.get(key, x), indices, -1) for key, x in orders.items()}

    @staticmethod
    def find_learned_outputs(state: StateDict) -> Tensor | None:
        if (tokens := state.get('decode_head.decoder.tokens')) is None:
            return None
        return state.get('decode_head.order', torch.zeros(tokens.shape[1])) >= 0

    def prepare_training(self) -> None:
        self._is_rebuilt = False

    def register_feature_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        return self.decoder.project.register_forward_hook(
            lambda _module, _inputs, output: hook(output.permute(0, 3, 1, 2))
        )

    def get_new_layers(self) -> dict[nn.Module, int]:
        """Return the decoder of the newest classes, with its number of channels."""
        newest: Any = self.added[-1:]
        return {added: added.decoder.project.out_features for added in newest}

    def resize_to_state_dict(self, state: StateDict, prefix: str) -> None:
        """Validate the head's weights in ``state``, and build the decoders that its steps have added."""
        head_state = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        if 'kernels' in head_state:
            raise InputError(
                'The checkpoint is a released StructToken one: convert it with `mmcsseg convert`.'
            )
        if 'decoder.tokens' not in head_state:
            return
        for name, actual in infer_head_arguments(head_state).items():
            if actual != self._decoder_args[name]:
                raise InputError(
                    f"The checkpoint's StructTokenHead has {name}={actual!r}, but the config's has "
                    f'{self._decoder_args[name]!r}: set decode_head.{name} to match.'
                )
        previous_groups = self._get_groups()
        output_count = len(head_state.get('order', head_state['decoder.tokens'][0]))
        if output_count != self.num_classes:
            warnings.warn(
                f"The checkpoint's StructTokenHead has {output_count} classes, not {self.num_classes}. "
                'Nearly all of its weights depend on that, so the head starts untrained.',
                stacklevel=2,
            )
        if 'order' in head_state and output_count == self.num_classes:
            count = sum(key.endswith('.readout.bias') for key in head_state)
            added = [len(head_state[f'added.{index}.readout.bias']) for index in range(count)]
            self._set_groups([head_state['decoder.tokens'].shape[1], *added])
            if self.order is None:
                self.order = head_state['order'].to(self.decoder.tokens.device, copy=True)
        else:
            self._set_groups([self.num_classes])
            self.order = None
        self._is_rebuilt |= self._get_groups() != previous_groups

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        # mmengine only warns of mismatched weights, and would leave the head untrained.
        self.resize_to_state_dict(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def _get_groups(self) -> list[int]:
        return [self.decoder.tokens.shape[1], *(a.readout.out_features for a in self.added)]  # type: ignore[union-attr,list-item]

    def _set_groups(self, groups: list[int]) -> None:
        """Build one decoder for each class count in ``groups``, keeping those that already match."""
        template, current = self.decoder.tokens, self._get_groups()
        if current[0] != groups[0]:
            self.decoder = self._build_base_decoder(groups[0]).to(template)
        if current[1:] != groups[1 : len(current)]:
            self.added = nn.ModuleList()
        for size in groups[1 + len(self.added) :]:
            self.added.append(AddedClassDecoder(size, **self._added_args).to(template))
        self.train(self.training)

    def _build_base_decoder(self, num_classes: int) -> TokenDecoder:
        if num_classes < 2:
            raise InputError(
                'StructTokenHead normalizes across classes, so with one output it gives a constant: '
                'use num_classes=2 or more, without out_channels=1.'
            )
        if num_classes == 2:
            warnings.warn(
                'StructTokenHead normalizes across classes, which leaves little more than a sign of two.',
                stacklevel=2,
            )
        return TokenDecoder(num_tokens=num_classes, **self._decoder_args)


def infer_head_arguments(state: StateDict) -> dict[str, Any]:
    """Return the ``StructTokenHead`` arguments, except ``num_classes``, that match a state dict."""
    channels, in_channels = state['decoder.project.weight'].shape
    hidden, width = state['decoder.blocks.0.ffn.conv1.weight'].shape
    _, num_tokens, *token_size = state['decoder.tokens'].shape
    is_pointwise = 'decoder.blocks.0.mixing.weights.weight' in state
    block_indices = {key.split('.')[2] for key in state if key.startswith('decoder.blocks.')}
    return {
        'variant': 'pwe' if is_pointwise else 'cse' if width == num_tokens else 'sse',
        'in_channels': in_channels,
        'channels': channels,
        'token_size': tuple(token_size),
        'num_blocks': len(block_indices),
        'mlp_ratio': hidden // width,
    }
