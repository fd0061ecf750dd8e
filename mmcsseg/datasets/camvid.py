"""CamVid (Brostow, Fauqueur and Cipolla), in the 11 classes of Badrinarayanan, Kendall and Cipolla."""

from pathlib import Path
from typing import Any, ClassVar

from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from ..ops import IGNORE

_VOID = 11
_COLORS = {
    'sky': [128, 128, 128],
    'building': [128, 0, 0],
    'pole': [192, 192, 128],
    'road': [128, 64, 128],
    'pavement': [60, 40, 222],
    'tree': [128, 128, 0],
    'sign': [192, 128, 128],
    'fence': [64, 64, 128],
    'car': [64, 0, 128],
    'pedestrian': [64, 64, 0],
    'bicyclist': [0, 128, 192],
}


@DATASETS.register_module()
class CamVidDataset(BaseSegDataset):
    """CamVid: PNG or JPEG images, and gray masks with the values 0 to 10. The value 11 is ignored.

    It takes the arguments of mmseg's ``BaseSegDataset``.
    """

    METAINFO: ClassVar[dict[str, Any]] = {
        'classes': tuple(_COLORS),
        'palette': list(_COLORS.values()),
    }

    def load_data_list(self) -> list[dict]:
        if any(Path(self.data_prefix['img_path']).rglob('*.png')):
            self.img_suffix = '.png'
        return super().load_data_list()

    @classmethod
    def get_label_map(cls, new_classes: Any = None) -> dict[int, int]:
        return {**(super().get_label_map(new_classes) or {}), _VOID: IGNORE}
