"""Exporting a checkpoint as files that run without mmcsseg."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmseg.registry import MODELS, TRANSFORMS

from ..checkpoint.config_sanitizer import strip_training_options
from ..checkpoint.format import save_tensors
from ..datasets.io.intensity import describe_intensity_range
from ..deploy.onnx_export import OnnxExportWrapper, build_onnx, require_onnx
from ..inference.class_mapping import ClassMapping
from ..inference.loaded_model import LoadedModel, get_transforms, wrap_pipeline
from ..utils import provenance
from ..utils.config_loading import ConfigSource, iterate_dicts, load_config
from ..utils.config_writing import format_config, list_config_files
from ..utils.outputs import check_outputs, open_output, remove_output, resolve_output, write_output


@dataclass
class Exported:
    """The result of :func:`export`.

    Attributes:
        files: The files that were written.
        notes: Messages on how to use them.
    """

    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def export(
    checkpoint: str | Path,
    out: str | Path,
    *,
    onnx: bool = False,
    config: ConfigSource | None = None,
) -> Exported:
    """Write ``config.py``, ``model.pth`` and ``classes.json`` for use with mmseg alone.

    Args:
        checkpoint: The model to export.
        out: The output directory.
        onnx: Also write ``model.onnx``. A model that mmseg cannot build is exported only as ONNX.
        config: The model's config, if it was trained by mmseg's own runner.

    Returns:
        The written files, and notes on them.
    """
    out, result = Path(out), Exported()
    if onnx:
        require_onnx('--onnx')
    loaded = LoadedModel.open(checkpoint, config)
    config_path, weights_path, onnx_path = out / 'config.py', out / 'model.pth', out / 'model.onnx'
    meta = loaded.checkpoint.dataset_meta
    mmseg_config = {
        'default_scope': 'mmseg',
        'model': strip_training_options(loaded.config),
        'test_pipeline': wrap_pipeline(loaded.test_pipeline, training=False),
    }
    custom_types = sorted(_find_custom_types(mmseg_config))
    if custom_types:
        require_onnx(f'mmseg has no {custom_types[0]}, so this model is exported as ONNX, which')

    kinds = {
        config_path: provenance.EXPORTED_CONFIG,
        weights_path: provenance.EXPORTED_WEIGHTS,
        onnx_path: provenance.EXPORTED_GRAPH,
    }
    written = [] if custom_types else [config_path, weights_path]
    if onnx or custom_types:
        written.append(onnx_path)
    # The remaining files of an earlier export belong to another model.
    stale = [p for p in kinds if p not in written and kinds[p].recognizes(resolve_output(p))]
    outputs = {path: kinds[path] for path in written + stale}
    inputs = [checkpoint, *(list_config_files(load_config(config)) if config else ())]
    check_outputs({**outputs, out / provenance.MAPPING_NAME: provenance.MAPPING}, inputs)
    mapping = ClassMapping(loaded.checkpoint, out, outputs)

    if onnx_path in written:
        transforms = get_transforms(loaded.test_pipeline)
        content, error = build_onnx(OnnxExportWrapper(loaded.model, transforms, meta['values']))
    mapping.write()
    for path in stale:
        remove_output(path, kinds[path])
    if onnx_path in written:
        write_output(onnx_path, kinds[onnx_path], provenance.sign_onnx(content))
        result.files.append(onnx_path)
        result.notes.append(
            f"onnxruntime's logits are within {error:.0e} of torch's, relative to the largest."
        )
    if custom_types:
        result.notes.append(
            f'mmseg has no {" or ".join(custom_types)}, so this model is exported as ONNX alone.'
        )
    else:
        write_output(config_path, kinds[config_path], format_config(mmseg_config, 'export'))
        state = {'meta': {'dataset_meta': meta}, 'state_dict': loaded.checkpoint.weights}
        with open_output(weights_path, kinds[weights_path]) as file:
            save_tensors(state, file)
        result.files += [config_path, weights_path]
        if meta['values'] != list(range(len(meta['values']))):
            result.notes.append(
                f"mmseg predicts output numbers; {mapping.path.name} gives each one's mask value."
            )
    if intensity_range := meta.get('intensity_range'):
        description = describe_intensity_range(intensity_range)
        result.notes.append(f'The model takes 8-bit images, so convert others first. {description}')
    result.files.append(out / mapping.path.name)
    return result


def _find_custom_types(config: dict[str, Any]) -> set[str]:
    """Return the types in ``config`` that only mmcsseg provides."""
    classes = {**TRANSFORMS.module_dict, **MODELS.module_dict}
    names = {entry.get('type', '') for entry in iterate_dicts(config)} & classes.keys()
    return {name for name in names if classes[name].__module__.startswith('mmcsseg.')}
