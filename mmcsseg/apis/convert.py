"""Converting a released StructToken checkpoint to mmcsseg's format."""

import ast
import re
from pathlib import Path
from typing import Any

from mmengine.config import ConfigDict
from mmengine.registry import init_default_scope
from mmseg.datasets import ADE20KDataset
from mmseg.registry import MODELS

from ..checkpoint.mmseg_checkpoint import convert_mmseg_checkpoint
from ..checkpoint.safe_loading import read_checkpoint_file, validate_state_dict
from ..compat import strip_scopes
from ..convert import struct_token_head
from ..models.decode_heads.struct_token_head import infer_head_arguments
from ..utils.config_loading import load_config
from ..utils.config_writing import format_config
from ..utils.errors import InputError
from ..utils.outputs import check_outputs, write_output
from ..utils.provenance import NEW_FILE

_NORMALIZATIONS = {
    'imagenet': {'mean': [123.675, 116.28, 103.53], 'std': [58.395, 57.12, 57.375]},
    'half': {'mean': [127.5] * 3, 'std': [127.5] * 3},
}
# By the width of the backbone and the variant, from the released configs.
_RELEASED_NORMALIZATIONS = {
    **{(width, variant): 'imagenet' for width in (192, 384) for variant in ('cse', 'sse', 'pwe')},
    **{(width, variant): 'half' for width in (768, 1024) for variant in ('sse', 'pwe')},
    (768, 'cse'): 'imagenet',
}
_NORMALIZE_PATTERN = r"type='Normalize',mean=(\[[\d.,]+\]),std=(\[[\d.,]+\]),to_rgb=(True|False)"
_PATCH_SIZE, _HEAD_WIDTH = 16, 64


def convert(released: str | Path, out: str | Path, normalisation: str | None = None) -> list[Path]:
    """Convert a released StructToken checkpoint.

    Args:
        released: The authors' checkpoint.
        out: The directory for ``model.pth`` and ``config.py``.
        normalisation: ``'imagenet'`` or ``'half'`` (127.5). By default what the file records, or
            else that of the released ADE20K model of its size and variant.

    Returns:
        The paths of the two files.
    """
    files = [Path(out) / 'model.pth', Path(out) / 'config.py']
    check_outputs(dict.fromkeys(files, NEW_FILE), [released])
    content = read_checkpoint_file(released)
    state = content['state_dict']
    if not {'decode_head.kernels', 'backbone.pos_embed'} <= state.keys():
        raise InputError(f'{released} is not a released StructToken model on a ViT.')
    head = struct_token_head(state)
    weights = {key: value for key, value in state.items() if key.startswith('backbone.')}
    weights |= {f'decode_head.{key}': value for key, value in head.items()}

    head_args, num_classes = infer_head_arguments(head), head['decoder.tokens'].shape[1]
    crop = tuple(_PATCH_SIZE * side for side in head_args['token_size'])
    model_size = 'l' if head_args['in_channels'] >= 1024 else 't'
    mean_and_std = _get_normalization(content, head_args, normalisation, released)
    config = load_config(f'mmcsseg::struct_token/vit_{model_size}_ade20k.py', {'model': {
        'data_preprocessor': {'size': crop, **mean_and_std},
        'backbone': {
            'img_size': crop,
            'embed_dims': head_args['in_channels'],
            'num_heads': max(1, head_args['in_channels'] // _HEAD_WIDTH),
            'num_layers': sum(key.endswith('.ln2.weight') for key in weights),
            'init_cfg': None,
        },
        'decode_head': {**head_args, 'num_classes': num_classes},
        'test_cfg': {'crop_size': crop, 'stride': tuple(2 * side // 3 for side in crop)},
    }})  # fmt: skip
    for pipeline in (config.test_pipeline, config.test_dataloader.dataset.pipeline):
        pipeline[1].scale = (4 * min(crop), min(crop))
    init_default_scope('mmseg')
    weights = validate_state_dict(MODELS.build(ConfigDict(config.model)), weights, released)
    meta = content['meta']
    if num_classes != len(ADE20KDataset.METAINFO['classes']):
        meta = {'CLASSES': meta.get('CLASSES') or list(range(num_classes))}
    convert_mmseg_checkpoint({'state_dict': weights, 'meta': meta}, released, config).save(files[0])
    write_output(files[1], NEW_FILE, format_config(strip_scopes(config), 'convert'))
    return files


def _get_normalization(
    content: dict[str, Any], head_args: dict[str, Any], name: str | None, path: str | Path
) -> dict[str, Any]:
    if name is None:
        # mmseg stored its config as Python source, which is read and never run.
        text = re.sub(r'\s', '', str(content['meta'].get('config')))
        matches = set(re.findall(_NORMALIZE_PATTERN, text))
        if len(matches) == 1:
            values = map(ast.literal_eval, matches.pop())
            return dict(zip(('mean', 'std', 'bgr_to_rgb'), values, strict=True))
        if not matches:
            name = _RELEASED_NORMALIZATIONS.get((head_args['in_channels'], head_args['variant']))
    if name not in _NORMALIZATIONS:
        raise InputError(
            f'The input normalization of {path} is unknown: pass --normalisation imagenet or half.'
        )
    return _NORMALIZATIONS[name]
