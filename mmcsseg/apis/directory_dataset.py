"""A dataset given as directories (``--images``, ``--masks``), and the configs built from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoint.format import Checkpoint
from ..continual import Scenario
from ..continual.class_names import find_background
from ..datasets.io.label_mapping import LabelMapping
from ..datasets.mask_folder import select_config_classes
from ..datasets.metainfo import ClassMetadata
from ..utils.errors import InputError


@dataclass(frozen=True)
class Folder:
    """Images with masks, as ``--images``, ``--masks`` and the related flags describe them.

    Attributes:
        images: The image directory.
        masks: The mask directory, or a labeling tool's export.
        classes: ``'1=road,2=car'`` or ``{1: 'road', '#ff0000': 'crack'}``. For an export that names
            its classes, this selects them by name and sets their values; by default all are used.
        split: A text file that lists the images to use.
        ignore: The mask value, or an export's category, to ignore; by default 255, unless
            ``classes`` names it.
        others: The meaning of unnamed values: ``'background'``, ``'unlabelled'`` (any old class)
            or ``'ignore'``.
        mask_suffix: The end of the stems of the masks to use; by default it is inferred.
        line_width: The width of LabelMe lines in pixels; by default 10.
    """

    images: str | Path
    masks: str | Path
    classes: str | Mapping[int | str, str] | None = None
    split: str | Path | None = None
    ignore: int | str | None = None
    others: str | None = None
    mask_suffix: str | None = None
    line_width: int | None = None

    @property
    def label_mapping(self) -> LabelMapping:
        """The classes and their values. Without ``classes``, they are read from the export."""
        return select_config_classes(vars(self))[0]

    def build_dataloader_config(
        self, pipeline: Sequence[dict] = (), batch_size: int = 1, require_classes: bool = True
    ) -> dict:
        """Return the config of a dataloader over a ``MaskFolder`` with these arguments."""
        dataset = {**vars(self), 'type': 'MaskFolder', 'pipeline': list(pipeline)}
        dataset |= {key: str(dataset[key]) for key in ('images', 'masks', 'split') if dataset[key]}
        dataset['require_classes'] = require_classes
        if isinstance(self.classes, Mapping):
            dataset['classes'] = {str(value): name for value, name in self.classes.items()}
        return {'batch_size': batch_size, 'num_workers': 0, 'dataset': dataset}


def build_scenario_config(scenario: Scenario, metadata: Mapping[str, ClassMetadata]) -> dict:
    """Return a ``scenario`` config that lists its classes, and so needs no earlier step's data."""
    background = scenario.background
    return {
        'classes': [(name, entry.value, entry.color) for name, entry in metadata.items()],
        'steps': [{'classes': list(s.classes), 'domains': list(s.domains)} for s in scenario.steps],
        'background': False if background is None else list(metadata).index(background),
    }


def strip_protocol(checkpoint: Checkpoint) -> Checkpoint:
    """Return ``checkpoint`` without its untrained steps, disjoint protocol and validation split."""
    steps = checkpoint.scenario.steps[: checkpoint.step + 1]
    scenario = replace(checkpoint.scenario, steps=steps, overlapped=True, val_split=0.0)
    return _migrate_background(replace(checkpoint, scenario=scenario))


def _migrate_background(checkpoint: Checkpoint) -> Checkpoint:
    """Declare as the background a class such as ``_background_``, which 0.3.0 treated as an object."""
    scenario = checkpoint.scenario
    classes = scenario.get_seen_classes(checkpoint.step)
    background = find_background(classes)
    # The background becomes channel 0. Only ClosedForm stores its state by name, not by channel.
    has_named_state = all(key.endswith(':ClosedForm') for key in checkpoint.parts)
    if scenario.background or not background or not (background == classes[0] or has_named_state):
        return checkpoint
    return replace(checkpoint, scenario=scenario.declare_background(background))


def check_background(mapping: LabelMapping, scenario: Scenario, path: str | Path) -> None:
    """Reject a background class for a model that has none: it would absorb the old classes."""
    if mapping.background not in (None, *scenario.classes) and scenario.background is None:
        raise InputError(
            f'{path} has no class called background: leave it out of --classes, and use --others '
            'unlabelled for pixels that may be any of its classes.'
        )
