"""Pretrained weights from timm. A config names them as ``checkpoint='timm://resnet18.tv_in1k'``."""

import os
import re
from typing import Any

from mmengine.runner import CheckpointLoader
from torch import Tensor

from ...utils.errors import InputError

_VIT_NAMES = {
    r'^blocks\.': 'layers.',
    r'^norm\.': 'ln1.',
    r'^patch_embed\.proj\.': 'patch_embed.projection.',
    r'\.norm(\d)\.': r'.ln\1.',
    r'\.attn\.qkv\.': '.attn.attn.in_proj_',
    r'\.attn\.proj\.': '.attn.attn.out_proj.',
    r'\.mlp\.fc1\.': '.ffn.layers.0.0.',
    r'\.mlp\.fc2\.': '.ffn.layers.1.',
}


def create_timm_model(name: str, pretrained: bool = False, file: str | None = None) -> Any:
    """Create a timm model without its classifier, for images of any size.

    Args:
        name: A name from ``timm.list_models()``, optionally with a pretrained tag.
        pretrained: Whether to load pretrained weights.
        file: A local weights file to load instead of downloading.
    """
    try:
        import timm
    except ImportError as error:
        raise InputError(f'{name} comes from timm: run `pip install timm`.') from error

    if ':' in name or not timm.is_model(name):
        raise InputError(f'timm has no model {name!r}: see timm.list_models().')
    if file is not None and not os.path.isfile(file):
        raise InputError(f'The weights file {file} does not exist.')
    family = timm.models.model_entrypoint(name.partition('.')[0]).__module__.rpartition('.')[2]
    options: dict[str, Any] = {
        'num_classes': 0,
        'pretrained_cfg_overlay': {'file': file, 'custom_load': False} if file else None,
    }
    if family in ('vision_transformer', 'deit', 'eva'):
        options['dynamic_img_size'] = True
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub's and the file readers' errors share no base class.
        cause = str(error).strip().partition('\n')[0]
        if file:
            raise InputError(f'{file} does not hold the weights of {name} ({cause}).') from error
        raise InputError(
            f'Could not get {name} ({cause}): give a local file, with --weights or '
            'model.backbone.init_cfg.checkpoint.'
        ) from error


@CheckpointLoader.register_scheme(prefixes='timm://')
def load_from_timm(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Return timm's pretrained weights with the keys of mmseg's ``ResNet`` or ``VisionTransformer``."""
    state = create_timm_model(filename.removeprefix('timm://'), pretrained=True).state_dict()
    if 'cls_token' in state:
        for pattern, replacement in _VIT_NAMES.items():
            state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state
