"""Conversion of other projects' state dicts to the keys of this package's modules."""

from collections.abc import Mapping

from torch import Tensor

from .utils.errors import InputError

_STRUCT_TOKEN_NAMES = {
    'kernels': 'tokens',
    'dec_proj': 'project',
    'residual_block': 'final',
    'layers': 'blocks',
    'cross_attn': 'mixing',
    'attn': 'mixing',
    'query_map': 'query',
    'key_map': 'key',
    'value_map': 'value',
    'out_project': 'out',
    'attn_pw_conv': 'weights',
    'ffn1': 'ffn',
    'ffn2': 'feature_ffn',
    'pwconv1': 'conv1',
    'dwconv': 'conv2',
    'pwconv2': 'conv3',
}


def struct_token_head(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert a released StructToken head's weights so that ``StructTokenHead`` loads them strictly.

    Args:
        state_dict: The head's, with or without the ``decode_head.`` prefix, or a whole model's.

    Returns:
        The head's state dict, without a prefix.
    """
    prefix = 'decode_head.'
    head = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    head = head or dict(state_dict)
    if 'kernels' not in head:
        raise InputError('These are not the weights of a released StructToken head: no kernels.')
    converted = {}
    for key, value in head.items():
        name = '.'.join(_STRUCT_TOKEN_NAMES.get(part, part) for part in key.split('.'))
        is_pointwise = key.endswith('.weight') and value.shape[2:] == (1, 1)
        converted[f'decoder.{name}'] = value.flatten(1) if is_pointwise else value
    return converted
