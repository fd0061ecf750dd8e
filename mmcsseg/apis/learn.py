"""Learning the classes of an image directory, from scratch or on top of a checkpoint."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from ..checkpoint.format import Checkpoint
from ..checkpoint.mmseg_checkpoint import load_any_checkpoint
from ..compat import close_log_files
from ..continual import Scenario, Step
from ..continual.class_names import is_removed_class
from ..datasets.dataset_wrappers import get_class_metadata
from ..datasets.metainfo import collect_class_metadata
from ..engine import ContinualRunner, Interrupted
from ..inference.loaded_model import get_transforms, wrap_pipeline
from ..utils.config_loading import ConfigSource, load_config
from ..utils.device import DeviceSource, use_device
from ..utils.errors import InputError
from ..utils.outputs import open_output
from ..utils.provenance import CHECKPOINT
from . import default_configs
from .directory_dataset import Folder, build_scenario_config, check_background, strip_protocol
from .learn_output import check_nothing_lost, list_image_digests, lock_checkpoint


def learn(
    folder: Folder,
    out: str | Path,
    *,
    start: str | Path | None = None,
    config: ConfigSource | None = None,
    backbone: str | None = None,
    weights: str | Path | None = None,
    size: int | None = None,
    options: Mapping[str, Any] | None = None,
    device: DeviceSource = None,
) -> dict[str, int]:
    """Learn the classes of ``folder`` as one step, and write a checkpoint.

    Args:
        folder: The images and masks of the step.
        out: The checkpoint to write.
        start: A checkpoint whose classes to keep. It needs none of its images, and may be ``out``.
        config: The config of ``start``, if that is an mmseg checkpoint.
        backbone: Without ``start``, a timm model in place of DINOv2-small.
        weights: A local file with the backbone's weights, in place of the download.
        size: Without ``start``, the shorter side to which images are scaled.
        options: Overrides for the generated config, as for ``train``.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The mask value of each class of the new model.
    """
    with use_device(device), lock_checkpoint(Path(out), inputs=[config, weights, folder.split]):
        return _learn_step(folder, Path(out), start, config, backbone, weights, size, options)


def _learn_step(
    data: Folder,
    out: Path,
    start: str | Path | None,
    config: ConfigSource | None,
    backbone: str | None,
    weights: str | Path | None,
    size: int | None,
    options: Mapping[str, Any] | None,
) -> dict[str, int]:
    mapping = data.label_mapping
    if start is None:
        if config is not None:
            raise InputError('--config describes the checkpoint of --from, so it needs --from.')
        if len(mapping.classes) < 2:
            raise InputError(
                'One class alone would cover every pixel: add 0=background, or --others background.'
            )
        step_config = default_configs.build_closed_form_config(backbone, weights, size)
        old, known, scenario = None, {}, Scenario((), (), mapping.background)
    else:
        old, step_config = _load_start(start, config)
        _check_unchanged(step_config, start, backbone, size)
        check_background(mapping, old.scenario, start)
        scenario, old_metadata = old.scenario, get_class_metadata(old.dataset_meta)
        known = {k: v for k, v in old_metadata.items() if k in scenario.get_seen_classes(old.step)}
    # The model may have another name for its background.
    background = mapping.background if scenario.background else None
    step = Step(tuple(name for name in mapping.classes if name != background))
    scenario = replace(scenario, steps=(*scenario.steps, step))

    batch_size = default_configs.select_batch_size(old.config if old else {})
    pipeline = wrap_pipeline(step_config.pop('train_pipeline'), training=True)
    dataloader = data.build_dataloader_config(pipeline, batch_size)
    metadata = collect_class_metadata([dataloader['dataset']], known)
    if background and background != scenario.background and background not in known:
        metadata.pop(background, None)
    # Programs may rely on the output numbers of a trained model, so there new classes come last.
    leading = {} if default_configs.is_closed_form(step_config) else known
    metadata = {**leading, **dict(sorted(metadata.items(), key=lambda item: item[1].value))}
    image_digests = list_image_digests(data)
    check_nothing_lost(out, start, old, data, image_digests, metadata)
    step_config['model']['decode_head'].update(num_classes=len(metadata), out_channels=None)
    step_config.update(
        default_scope='mmseg',
        scenario=build_scenario_config(scenario, metadata),
        train_dataloader=dataloader,
        test_pipeline=wrap_pipeline(step_config['test_pipeline'], training=False),
        train_cfg={},
        default_hooks={'checkpoint': {'by_epoch': False}, 'logger': {'interval': 20}},
        randomness={'seed': 0},
        load_from=start and str(start),
        image_digests=image_digests,
    )
    # With its own dataset, the step also trains on the images without a new class.
    step_config['scenario']['steps'][-1]['train'] = {}

    with tempfile.TemporaryDirectory() as work_dir, close_log_files():
        step_config['work_dir'] = work_dir
        runner = ContinualRunner.from_cfg(load_config(Config(step_config), options))
        try:
            runner.train(old)
        except Interrupted as stop:  # There is nothing to resume.
            stop.args = (f'Stopped. {out} is unchanged.',)
            raise
        trained_path = runner.directory.get_step_path(len(scenario.steps) - 1)
        with trained_path.open('rb') as trained_file, open_output(out, CHECKPOINT) as file:
            shutil.copyfileobj(trained_file, file)
    return {name: entry.value for name, entry in metadata.items() if not is_removed_class(name)}


def _load_start(path: str | Path, config: ConfigSource | None) -> tuple[Checkpoint, dict[str, Any]]:
    """Return the checkpoint at ``path``, and the config for its next step."""
    keys = ('model', 'method', 'optim_wrapper', 'train_pipeline', 'test_pipeline')
    checkpoint, step_config = load_any_checkpoint(path, config, *keys)
    if checkpoint.progress is not None:
        raise InputError(f'{path} stops inside step {checkpoint.step}: use a step_N.pth.')
    if required := default_configs.build_required_config(step_config):
        step_config = required
    elif not (checkpoint.parts and default_configs.is_closed_form(step_config)):
        step_config = default_configs.build_gradient_config(step_config)
    return strip_protocol(checkpoint), step_config


def _check_unchanged(
    step_config: Mapping[str, Any], start: str | Path, backbone: str | None, size: int | None
) -> None:
    transforms = get_transforms(step_config['test_pipeline'])
    sizes = [np.min(transform['scale']) for transform in transforms if transform.get('scale')]
    trained_backbone = step_config['model']['backbone'].get('model_name')
    if backbone not in (None, trained_backbone) or size not in (None, *sizes):
        raise InputError(
            f'The backbone and the image size are those of {start}: leave out --backbone and --size.'
        )
