"""Predicting masks, for image files or inside a program."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from mmengine.logging import MMLogger
from PIL import Image

from ..adaptation import SelfAdaptation
from ..adaptation.settings import Adaptation, AdaptationSource
from ..compat import get_amp_dtype
from ..datasets.io.images import list_images
from ..datasets.transforms.loading import render_preview
from ..inference.class_mapping import ClassMapping
from ..inference.image_predictor import ImagePredictor
from ..inference.loaded_model import LoadedModel
from ..inference.predictor import Predictor
from ..utils import provenance
from ..utils.config_loading import ConfigSource
from ..utils.device import DeviceSource, use_device
from ..utils.errors import InputError
from ..utils.outputs import check_outputs, open_output, write_png
from ..utils.progress import log_progress
from ..visualization.drawing import render_overlay


@dataclass
class Predictions:
    """The result of :func:`predict`.

    Attributes:
        masks: The mask that was written for each image.
        failures: The error message for each image that has no mask.
    """

    masks: dict[Path, Path] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)


def load_predictor(
    checkpoint: str | Path,
    config: ConfigSource | None = None,
    device: DeviceSource = None,
    *,
    amp: bool = False,
    adapt: AdaptationSource | None = None,
) -> ImagePredictor:
    """Load a model once, to predict paths, PIL images or arrays. Arguments are as for :func:`predict`."""
    adaptation = None if adapt is None else Adaptation.from_config(adapt)
    with use_device(device) as device:
        loaded = LoadedModel.open(checkpoint, config)
        model = loaded.model.to(device)
        if adaptation is None:
            predictor = Predictor(model, get_amp_dtype(device) if amp else None)
        else:
            adaptation = replace(adaptation, amp=amp or adaptation.amp)
            predictor = SelfAdaptation(model, adaptation, loaded.checkpoint.config)
        model.cpu()  # The predictor runs its own copy.
        return ImagePredictor(loaded, predictor)


def predict(
    checkpoint: str | Path,
    images: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    overlays: bool = False,
    amp: bool = False,
    config: ConfigSource | None = None,
    adapt: AdaptationSource | None = None,
    device: DeviceSource = None,
) -> Predictions:
    """Write ``out/<stem>.png`` for each image, in the dataset's mask values, and ``out/classes.json``.

    Args:
        checkpoint: The model.
        images: Files or directories. An unreadable file is recorded as a failure and skipped.
        out: The output directory.
        overlays: Also write ``out/overlays/<stem>.jpg``, in color and with a legend.
        amp: Run the network in half precision.
        config: The model's config, if it was trained by mmseg's own runner.
        adapt: Adapt to each image: ``'san'``, ``'views'``, ``'full'``, a preset or a dict of options.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The written masks and the failures.
    """
    out, result = Path(out), Predictions()
    sources = [images] if isinstance(images, str | Path) else images
    paths = _find_images(sources, out, result.failures)
    mask_paths = {path: out / f'{path.stem}.png' for path in paths}
    overlay_paths = {path: out / 'overlays' / f'{path.stem}.jpg' for path in paths if overlays}
    outputs = dict.fromkeys(mask_paths.values(), provenance.PREDICTED_MASK)
    outputs |= dict.fromkeys(overlay_paths.values(), provenance.OVERLAY)
    outputs[out / provenance.MAPPING_NAME] = provenance.MAPPING
    check_outputs(outputs, inputs=[checkpoint, config, *paths, *result.failures])
    predictor = load_predictor(checkpoint, config, device, amp=amp, adapt=adapt)
    mapping = ClassMapping(predictor.checkpoint, out, mask_paths.values())
    progress = log_progress(paths, MMLogger.get_current_instance(), 'predicting')
    for path, prediction in zip(progress, predictor.iterate_predictions(paths), strict=True):
        if isinstance(prediction, InputError):
            result.failures[path] = str(prediction)
            continue
        if not result.masks:
            mapping.write()
        write_png(mask_paths[path], Image.fromarray(prediction.output), 'predict')
        result.masks[path] = mask_paths[path]
        if overlays:
            _write_overlay(overlay_paths[path], predictor, *prediction)
    return result


def _write_overlay(
    path: Path, predictor: ImagePredictor, image: np.ndarray, mask: np.ndarray
) -> None:
    values, names = list(predictor.classes), list(predictor.classes.values())
    indices = np.zeros(max(values) + 1, np.uint8)
    indices[values] = range(len(values))
    background = predictor.checkpoint.scenario.background
    overlay = render_overlay(
        render_preview(image), indices[mask], names, predictor.palette, background
    )
    with open_output(path, provenance.OVERLAY) as file:
        overlay.save(file, 'JPEG', quality=90, comment=provenance.OVERLAY_COMMENT)


def _find_images(sources: Sequence[str | Path], out: Path, failures: dict[Path, str]) -> list[Path]:
    """Return the images in ``sources``. Those that share a stem are added to ``failures`` instead."""
    by_stem: dict[str, dict[Path, Path]] = defaultdict(dict)
    for source in map(Path, sources):
        paths = list_images(source, excluded=out) if source.is_dir() else [source]
        if not paths:
            failures[source] = f'{source} holds no images.'
        for path in paths:
            by_stem[path.stem][path.resolve()] = path
    groups = [list(group.values()) for group in by_stem.values()]
    for group in groups:
        for path in group:
            if other := next((duplicate for duplicate in group if duplicate != path), None):
                remedy = 'rename one, or predict them into separate directories'
                failures[path] = f'{path} and {other} have the same stem: {remedy}.'
    return [group[0] for group in groups if len(group) == 1]
