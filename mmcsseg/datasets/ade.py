"""ADE20K as the continual segmentation papers use it."""

from typing import Any, ClassVar

from mmseg.datasets import ADE20KDataset, BaseSegDataset
from mmseg.registry import DATASETS


@DATASETS.register_module()
class ADE20KWithBackground(BaseSegDataset):
    """ADE20K with 151 classes: the value 0, which mmseg ignores, is the background.

    It takes the arguments of mmseg's ``BaseSegDataset``.
    """

    METAINFO: ClassVar[dict[str, Any]] = {
        'classes': ('background', *ADE20KDataset.METAINFO['classes']),
        'palette': [[0, 0, 0], *ADE20KDataset.METAINFO['palette']],
    }
