"""Evaluating a checkpoint on a config's test data or on a directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from ..adaptation import SelfAdaptation
from ..checkpoint.mmseg_checkpoint import load_any_checkpoint
from ..checkpoint.safe_loading import read_checkpoint_file, validate_state_dict
from ..compat import close_log_files, take_over_loading
from ..datasets.dataset_wrappers import get_class_metadata
from ..engine import ContinualRunner
from ..engine.runner.plain_runner import build_plain_runner, check_split_outputs
from ..evaluation.writers import guard_evaluator
from ..inference.loaded_model import wrap_pipeline
from ..utils.config_loading import ConfigSource
from ..utils.device import DeviceSource, use_device
from ..utils.errors import InputError
from .directory_dataset import Folder, build_scenario_config, check_background, strip_protocol
from .train import get_runner_class, prepare_config


def test(
    config: ConfigSource,
    checkpoint: str | Path,
    work_dir: str | Path | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    launcher: str = 'none',
    out: str | Path | None = None,
    show_dir: str | Path | None = None,
    tta: bool = False,
    device: DeviceSource = None,
) -> dict[str, Any]:
    """Evaluate a checkpoint on the config's test data.

    Args:
        config: A config or its path.
        checkpoint: The model to evaluate.
        work_dir: By default the config's, or ``work_dirs/<config name>``.
        options: Config overrides, as for ``train``.
        launcher: mmengine's distributed launcher.
        out: A directory for the predicted masks.
        show_dir: A directory for visualizations of the predictions.
        tta: Average over the config's ``tta_pipeline``.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The metrics.
    """
    run_config = prepare_config(config, work_dir, options, launcher)
    run_config.resume, run_config.load_from = False, str(checkpoint)
    if out:
        run_config.test_evaluator = guard_evaluator(run_config.get('test_evaluator'), out)
    if show_dir:
        run_config.merge_from_dict({
            'default_hooks.visualization': {'type': 'SegVisualizationHook', 'draw': True},
            'visualizer.save_dir': str(show_dir),
        })  # fmt: skip
    if tta:
        if run_config.get('adaptation'):
            raise InputError('--tta and adaptation both average over views: choose one.')
        if 'tta_pipeline' not in run_config:
            raise InputError('--tta needs a tta_pipeline in the config.')
        run_config.test_dataloader.dataset.pipeline = run_config.tta_pipeline
        tta_model = run_config.get('tta_model', {})
        run_config.model = {'type': 'SegTTAModel', **tta_model, 'module': run_config.model}
    with use_device(device, launcher), close_log_files():
        # Under a plain runner, IncrementalStepHook sets up the evaluation for the checkpoint's step.
        runner_class = Runner if tta else get_runner_class(run_config)
        if issubclass(runner_class, ContinualRunner):
            return runner_class.from_cfg(run_config).test()
        runner = build_plain_runner(run_config, runner_class)
        model = _load_weights_safely(runner, checkpoint)
        check_split_outputs(runner, 'test')
        if run_config.get('adaptation'):
            # This also removes DDP, which would average the ranks' gradients.
            model.test_step = SelfAdaptation(model, run_config.adaptation, run_config).test_step
            runner.model = model
        return runner.test()


def _load_weights_safely(runner: Runner, path: str | Path) -> Any:
    """Load a checkpoint without unpickling it, as mmengine would, and return the unwrapped model."""
    content, model = read_checkpoint_file(path), runner.model
    take_over_loading(runner)
    runner.call_hook('after_load_checkpoint', checkpoint=content)
    while hasattr(model, 'module'):
        model = model.module
    model.load_state_dict(validate_state_dict(model, content['state_dict'], path))
    return model


def test_folder(
    checkpoint: str | Path,
    folder: Folder,
    work_dir: str | Path | None = None,
    *,
    config: ConfigSource | None = None,
    device: DeviceSource = None,
) -> dict[str, Any]:
    """Evaluate a checkpoint on a directory.

    Args:
        checkpoint: The model to evaluate.
        folder: The images and masks.
        work_dir: The directory for the results; by default ``work_dirs/<checkpoint name>``.
        config: The model's config, if it was trained by mmseg's own runner.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The metrics.
    """
    trained, entries = load_any_checkpoint(checkpoint, config, 'model', 'test_pipeline')
    trained, mapping = strip_protocol(trained), folder.label_mapping
    check_background(mapping, trained.scenario, checkpoint)
    classes = trained.get_mask_values()
    if unknown := [name for name in mapping.classes if name not in (*classes, mapping.background)]:
        raise InputError(
            f'{folder.masks} has the class {unknown[0]}, but {checkpoint} knows only '
            f'{", ".join(classes)}: select the classes with --classes.'
        )
    pipeline = wrap_pipeline(entries['test_pipeline'], training=False)
    class_metadata = get_class_metadata(trained.dataset_meta)
    run_config = Config({
        'default_scope': 'mmseg',
        'model': entries['model'],
        'scenario': build_scenario_config(trained.scenario, class_metadata),
        'scoring': {'tiled': True},
        'test_dataloader': folder.build_dataloader_config(pipeline, require_classes=False),
        'test_cfg': {},
        'test_evaluator': [],
        'load_from': str(checkpoint),
        'work_dir': str(work_dir or Path('work_dirs') / Path(checkpoint).stem),
    })  # fmt: skip
    with use_device(device), close_log_files():
        return ContinualRunner.from_cfg(run_config).test(trained)
