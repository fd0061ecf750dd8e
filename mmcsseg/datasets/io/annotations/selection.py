"""The classes of a dataset: ``--classes``, ``--ignore`` and ``--others`` applied to ``--masks``."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from ....continual.class_names import BACKGROUND, find_background, normalize_class_name
from ....ops import IGNORE
from ....utils.errors import InputError
from ....utils.validation import validate_value
from ..file_pairing import DatasetFiles
from ..images import read_pixels
from ..label_mapping import LabelMapping, parse_code
from .base import Annotations, CategoryLabels, Size
from .detection import detect_annotations
from .labelme import DEFAULT_LINE_WIDTH

_LineWidth = Annotated[int, Field(gt=0, le=1000)]
_LABELME_IGNORED_NAME = '__ignore__'
_MAX_DIAGNOSED_IMAGES = 100


@dataclass(frozen=True)
class SelectedAnnotations:
    """Annotations whose categories are matched by name with the classes of ``mapping``."""

    source: Annotations
    mapping: LabelMapping
    ignored_names: frozenset[str]

    @cached_property
    def labels(self) -> CategoryLabels:
        """The label of each category, and of unannotated pixels."""
        classes, other_label = self.mapping.classes, self.mapping.other_label
        indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
        other_label = IGNORE if other_label is None else other_label
        names = self.source.categories.values()
        labels: dict[str | None, int] = {
            name: indices.get(normalize_class_name(name), other_label) for name in names
        }
        for name in (None, find_background(names)):
            labels[name] = 0 if self.mapping.background else other_label
        return labels | dict.fromkeys(sorted(self.ignored_names), IGNORE)

    def read_labels(self, image: str, size: Size) -> np.ndarray:
        """Return the (H, W) labels of ``image``, whose (width, height) is ``size``."""
        if Path(image) not in self.source.pairing.pairs:
            raise InputError(f'{self.source.files.masks} has no annotations of {image}.')
        return self.source.draw_labels(Path(image), size, self.labels)

    def find_absent_classes(self, present_labels: Collection[int]) -> list[InputError]:
        """Return one error for the classes whose labels are not in ``present_labels``, if any."""
        absent = [
            name
            for label, name in enumerate(self.mapping.classes)
            if label not in present_labels and name != self.mapping.background
        ]
        if not absent:
            return []
        message = (
            f'No image has a pixel of {", ".join(absent)}; the categories of '
            f'{self.source.files.masks} are {", ".join(self.source.categories.values())}: '
            'select the classes with --classes.'
        )
        return [InputError(message)]


def select_classes(
    files: DatasetFiles,
    classes: str | Mapping[int | str, str] | None,
    ignore: int | str | None,
    others: str | None,
    line_width: int | None,
) -> tuple[LabelMapping, SelectedAnnotations | None]:
    """Return a dataset's label mapping, and its annotations unless its masks are read by value.

    The arguments are those of :class:`MaskFolder`.
    """
    validate_value(_LineWidth | None, line_width, '--line-width')
    mapping = None if classes is None else LabelMapping.parse(classes, None, others)
    try:
        ignored_code = None if ignore is None else parse_code(str(ignore), '--ignore')
    except InputError:
        ignored_code = None  # It may be the name of a category.
    line_width = line_width or DEFAULT_LINE_WIDTH
    source = detect_annotations(files, mapping, ignored_code, line_width)
    if source is None:
        if classes is None:
            files.check_directories()
            raise InputError(
                f'{files.masks} does not name its classes: add --classes, as in '
                '"0=background,1=road,2=car".'
            )
        return LabelMapping.parse(classes, ignore, others), None

    ignored_names = _find_ignored_names(source, ignore, ignored_code)
    if mapping is None:
        mapping = LabelMapping.parse(_collect_used_classes(source, ignored_names), None, others)
    elif conflicts := ignored_names.intersection(mapping.classes):
        raise InputError(f'{min(conflicts)} is both in --classes and ignored.')
    if others is None and (
        mapping.background or source.needs_background({*mapping.classes, *ignored_names})
    ):
        mapping = replace(mapping, others=BACKGROUND)
    return mapping, SelectedAnnotations(source, mapping, ignored_names)


def _find_ignored_names(
    source: Annotations, ignore: int | str | None, code: int | None
) -> frozenset[str]:
    names = {name for name in source.categories.values() if name == ignore}
    names = names or {name for value, name in source.categories.items() if value == code}
    if ignore is not None and code is None and not names:
        raise InputError(
            f'--ignore names {ignore!r}, but the categories of {source.files.masks} are '
            f'{", ".join(source.categories.values())}.'
        )
    return frozenset({*names, _LABELME_IGNORED_NAME})


def _collect_used_classes(
    source: Annotations, ignored_names: frozenset[str]
) -> dict[int | str, str]:
    """Return the names, by value, of the categories that have annotations."""
    excluded = {find_background(source.categories.values()), *ignored_names}
    used = source.find_used_categories() - excluded
    if not used:
        for problem in source.pairing.problems:
            raise problem
        # A file that cannot be read hides its categories, so its error is the cause.
        for image in islice(source.pairing.pairs, _MAX_DIAGNOSED_IMAGES):
            height, width = read_pixels(image).shape[:2]
            source.draw_labels(image, (width, height), defaultdict(int))
        raise InputError(f'{source.files.masks} has no annotated region in {source.files.images}.')
    # Of two categories with one name, Roboflow annotates the second.
    values = {name: value for value, name in source.categories.items() if name in used}
    return {value: name for name, value in values.items()}
