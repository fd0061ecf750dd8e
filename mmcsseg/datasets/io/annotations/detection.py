"""Detection of the format of ``--masks``."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ....continual.class_names import normalize_class_name
from ....utils.errors import InputError
from ..file_pairing import DatasetFiles, pair_files
from ..images import JPEG_SUFFIXES, list_files, list_images
from ..label_mapping import LabelMapping
from ..masks import scan_codes
from .base import Annotations
from .class_directories import ClassDirectories
from .coco import CocoAnnotations
from .labelme import LabelMeAnnotations
from .named_masks import NamedMasks, find_class_file
from .yolo import YAML_SUFFIXES, YoloAnnotations, find_names_file

_SPLIT_NAME = re.compile(r'(train(ing|val)?|val(id|idation)?|test(ing)?)[\d_-]*', re.IGNORECASE)


def detect_annotations(
    files: DatasetFiles, mapping: LabelMapping | None, ignore: int | None, line_width: int
) -> Annotations | None:
    """Return the annotations at ``files.masks``; None for masks that are read by value.

    Args:
        files: The paths of the dataset.
        mapping: The parsed ``--classes``, if given. Mask files are read by name only if it selects
            classes that the source names.
        ignore: The mask value to ignore; by default 255, unless the source names it.
        line_width: The width of LabelMe lines in pixels.
    """
    if files.masks.is_file():
        return _open_file(files)
    if not files.masks.is_dir():
        return None
    if class_file := find_class_file(files.masks):
        return _open_named_masks(files, class_file, mapping, ignore)
    paths = list_images(files.masks, excluded=files.images)
    masks = [path for path in paths if path.suffix.lower() not in JPEG_SUFFIXES]
    is_yolo_root = (files.masks / 'labels').is_dir() and any(files.masks.glob('*.y*ml'))
    may_be_shapes = not (mapping and masks) or files.share_directory or is_yolo_root
    has_masks = bool(masks if files.share_directory else paths)
    if may_be_shapes and (shapes := _open_shapes(files, line_width, has_masks)):
        return shapes
    return None if files.share_directory else _open_class_directories(files, masks, mapping)


def _open_file(files: DatasetFiles) -> Annotations:
    suffix = files.masks.suffix.lower()
    if suffix in YAML_SUFFIXES:
        return YoloAnnotations(files, files.masks)
    if suffix == '.json':
        return CocoAnnotations(files, files.masks)
    raise InputError(
        f'--masks takes a directory, a COCO .json file or a YOLO .yaml file, not {files.masks}.'
    )


def _open_named_masks(
    files: DatasetFiles, class_file: Path, mapping: LabelMapping | None, ignore: int | None
) -> Annotations | None:
    try:
        masks = NamedMasks(files, class_file, ignore)
    except InputError:
        if mapping is None:
            raise
        return None  # --classes names the values, so the file is not needed.
    if mapping is None:
        return masks
    names = set(map(normalize_class_name, masks.categories.values()))
    return masks if _get_selected_names(mapping) <= names and not mapping.color_codes else None


def _open_shapes(files: DatasetFiles, line_width: int, has_masks: bool) -> Annotations | None:
    json_paths = list_files(files.masks, ('.json',))
    labelme = LabelMeAnnotations(files, json_paths, line_width)
    if labelme.file_count:
        return labelme
    text_paths = list_files(files.masks, ('.txt',))
    if text_paths and (names_path := find_names_file(files.masks)):
        return YoloAnnotations(files, names_path)
    coco_paths = [path for path in json_paths if b'"annotations"' in path.read_bytes()]
    if len(coco_paths) > 1:
        raise InputError(
            f'{coco_paths[0]} and {coco_paths[1]} are COCO files: give one as --masks.'
        )
    if coco_paths:
        return CocoAnnotations(files, coco_paths[0])
    if labelme.errors:
        raise next(iter(labelme.errors.values()))
    if has_masks:
        return None
    if list_files(files.masks, ('.xml',)):
        raise InputError(
            f'{files.masks} has XML files, such as Pascal VOC bounding boxes, which are not '
            'supported: export polygons or masks as COCO, LabelMe or YOLO segmentation.'
        )
    if text_paths:
        raise InputError(
            f'{files.masks} has text files, but no data.yaml in or above it names their classes: '
            'add one with names: [crack, rust], or give its path as --masks.'
        )
    return None


def _open_class_directories(
    files: DatasetFiles, masks: Sequence[Path], mapping: LabelMapping | None
) -> Annotations | None:
    paths_by_class = defaultdict(list)
    for path in masks:
        if path.parent == files.masks:
            return None
        paths_by_class[path.relative_to(files.masks).parts[0]].append(path)
    if mapping is None:
        # Subdirectories may also stand for splits or scenes.
        are_classes = bool(masks) and not any(
            _SPLIT_NAME.fullmatch(name) or (files.images / name).is_dir() for name in paths_by_class
        )
    else:
        selected = _get_selected_names(mapping).intersection(
            map(normalize_class_name, paths_by_class)
        )
        are_classes = bool(selected) and not _can_read_by_value(files, masks, mapping)
    return ClassDirectories(files, paths_by_class) if are_classes else None


def _can_read_by_value(files: DatasetFiles, masks: Sequence[Path], mapping: LabelMapping) -> bool:
    """Return whether each image has one mask, and the masks hold the values of ``mapping``."""
    try:
        if pair_files(files).problems:
            return False
    except InputError:
        return False
    labels = set(map(mapping.get_label, set().union(*scan_codes(masks, mapping))))
    return None not in labels and labels.issuperset(range(len(mapping.classes)))


def _get_selected_names(mapping: LabelMapping) -> set[str]:
    return {normalize_class_name(name) for name in mapping.classes if name != mapping.background}
