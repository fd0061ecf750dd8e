"""The components that a checkpoint's config may name, and registries that resolve no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mmengine.registry import Registry

from ..utils.errors import InputError

_RESIZE = 'scale scale_factor keep_ratio clip_object_border backend interpolation'
_LOAD_IMAGE = 'to_float32 color_type imdecode_backend ignore_empty'

# The transforms of mmseg and mmcv that only compute on a sample, each with its arguments. Not
# listed are those that resolve names outside the registries (Albu), or that can redirect a loader
# to another file (KeyMapper, TransformBroadcaster).
SAFE_TRANSFORMS = {
    'AdjustGamma': 'gamma',
    'CLAHE': 'clip_limit tile_grid_size',
    'CenterCrop': 'crop_size auto_pad pad_cfg clip_object_border',
    'Compose': 'transforms',
    'ConcatCDInput': 'input_keys',
    'GenerateEdge': 'edge_width ignore_index',
    'ImageToTensor': 'keys',
    'LoadAnnotations': 'reduce_zero_label imdecode_backend',
    'LoadBiomedicalAnnotation': 'decode_backend to_xyz to_float32',
    'LoadBiomedicalImageFromFile': 'decode_backend to_xyz to_float32',
    'LoadImageFromFile': _LOAD_IMAGE,
    'LoadImageFromNDArray': _LOAD_IMAGE,
    'LoadImageFromNpyFile': _LOAD_IMAGE,
    'LoadMultipleRSImageFromFile': 'to_float32',
    'LoadOneDLAnnotations': 'reduce_zero_label imdecode_backend',
    'LoadSingleRSImageFromFile': 'to_float32',
    'MultiScaleFlipAug': 'transforms scales scale_factor allow_flip flip_direction resize_cfg flip_cfg',
    'Normalize': 'mean std to_rgb',
    'PackSegInputs': 'meta_keys',
    'Pad': 'size size_divisor pad_to_square pad_val padding_mode',
    'PhotoMetricDistortion': 'brightness_delta contrast_range saturation_range hue_delta',
    'RGB2Gray': 'out_channels weights',
    'RandomApply': 'transforms prob',
    'RandomChoice': 'transforms prob',
    'RandomChoiceResize': f'scales resize_type max_size {_RESIZE}',
    'RandomCrop': 'crop_size cat_max_ratio ignore_index',
    'RandomCutOut': 'prob n_holes cutout_shape cutout_ratio fill_in seg_fill_in',
    'RandomFlip': 'prob direction swap_seg_labels',
    'RandomGrayscale': 'prob keep_channels channel_weights color_format',
    'RandomMosaic': 'prob img_scale center_ratio_range pad_val seg_pad_val',
    'RandomResize': f'ratio_range resize_type max_size {_RESIZE}',
    'RandomRotFlip': 'rotate_prob flip_prob degree',
    'RandomRotate': 'prob degree pad_val seg_pad_val center auto_bound',
    'Rerange': 'min_value max_value',
    'Resize': _RESIZE,
    'ResizeShortestEdge': 'scale max_size',
    'ResizeToMultiple': 'size_divisor interpolation',
    'SegRescale': 'scale_factor',
    'TestTimeAug': 'transforms',
    'ToTensor': 'keys',
}
# VPD downloads and unpickles files in its constructor; the other resolves a name with getattr.
UNSAFE_COMPONENTS = ('VPD', 'ZeroRedundancyOptimizer')


def find_registered(registry: Registry | None, name: Any) -> Any:
    """Look up a name like ``Registry.get``, but never import it.

    Args:
        registry: The registry to search, followed by its ancestors.
        name: The registered name, without a scope.

    Returns:
        The class or function, or None if ``name`` is not registered.
    """
    if registry is None or not isinstance(name, str):
        return None
    registry.import_from_location()
    return registry.module_dict.get(name) or find_registered(registry.parent, name)


def format_unregistered(name: Any) -> str:
    """Return the error message for a type ``name`` that is not registered."""
    return (
        f'It needs {name!r}, which is not registered: if it is your own, name its module with '
        '--import MODULE.'
    )


@contextmanager
def restrict_registries() -> Iterator[None]:
    """Make every registry lookup in this thread resolve registered names only."""
    token = _IS_RESTRICTED.set(True)
    try:
        yield
    finally:
        _IS_RESTRICTED.reset(token)


def _get_component(registry: Registry, key: str) -> Any:
    if not _IS_RESTRICTED.get():
        return _get_or_import(registry, key)
    # `scope.Name` is valid if that scope's registry is imported already.
    scope, name = registry.split_scope_key(key)
    scopes = {registry.root.scope: registry.root, **registry.root.children}
    if component := find_registered(scopes.get(scope) if scope else registry, name):
        return component
    raise InputError(format_unregistered(key))


# mmengine has no switch for this, and patching for the duration of a build is not thread-safe.
_IS_RESTRICTED = ContextVar('is_restricted', default=False)
_get_or_import = Registry.get
Registry.get = _get_component
