"""The interface of an annotation format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..file_pairing import DatasetFiles, Pairing

Size: TypeAlias = tuple[int, int]
"""The (width, height) of an image."""

CategoryLabels: TypeAlias = Mapping[str | None, int]
"""The label of each category by name. The key None stands for unannotated pixels."""


class Annotations(ABC):
    """The annotations of an image directory in one format.

    Attributes:
        files: The paths of the dataset.
        categories: The category names by their default value in predictions. A name may repeat.
    """

    files: DatasetFiles
    categories: Mapping[int, str]

    @cached_property
    def pairing(self) -> Pairing:
        """The selected images, each with its annotation file."""
        return self._pair_images()

    @abstractmethod
    def find_used_categories(self) -> set[str]:
        """Return the names of the categories that are annotated in the selected images."""

    @abstractmethod
    def draw_labels(self, image: Path, size: Size, labels: CategoryLabels) -> np.ndarray:
        """Validate the annotations of ``image``, and return its (H, W) uint8 labels."""

    def needs_background(self, classes: Collection[str]) -> bool:
        """Return whether a pixel may belong to none of ``classes``."""
        return True

    def get_cache_key(self) -> str:
        """Return what :meth:`draw_labels` depends on, besides the pair of files and ``labels``."""
        return f'{type(self).__name__} {self.categories}'

    @abstractmethod
    def _pair_images(self) -> Pairing: ...
