"""The kinds of file that mmcsseg writes, and how each is recognized by its content.

Files that users commonly edit (masks, configs, ONNX graphs) carry a digest of their content, so that
an edited file is no longer recognized. Release 0.3.0 wrote no digests; its files are recognized by
their structure.
"""

import json
import pickletools
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from .files import compute_digest

MAPPING_NAME = 'classes.json'
OVERLAY_COMMENT = b'mmcsseg predict'
THUMBNAIL_SIDE = 256
_LEGACY_EXPORT_HEADER = b'# Exported by mmcsseg. It needs only mmsegmentation.\n'
_ONNX_MARK = b'mmcsseg export, digest '


@dataclass(frozen=True)
class FileKind:
    """One kind of output file.

    Attributes:
        matches: Whether an existing file is of this kind. It may raise on a file of another format.
        conflict: What an error message says of a file that does not match.
    """

    matches: Callable[[Path], object]
    conflict: str = 'exists and is not from mmcsseg'

    def recognizes(self, path: Path) -> bool:
        """Whether ``path`` is a regular file of this kind."""
        try:
            return path.is_file() and bool(self.matches(path))
        except Exception:  # Each parser has errors of its own for a file of another format.
            return False


def define_text_kind(pattern: str) -> FileKind:
    """The kind of the text files whose beginning matches the regular expression ``pattern``."""

    def match_beginning(path: Path) -> object:
        with path.open(encoding='utf-8') as file:
            return re.match(pattern, file.read(4096))

    return FileKind(match_beginning)


def define_png_kind(command: str) -> FileKind:
    """The kind of the PNG files that were saved with :func:`sign_png` for ``command``."""

    def match_signature(path: Path) -> bool:
        with Image.open(path) as image:
            return image.info.get('Software') == f'mmcsseg {command}' and (
                'Digest' not in image.info
                or image.info['Digest'] == compute_digest(image.tobytes())
            )

    return FileKind(match_signature, f'exists and is not from mmcsseg {command}')


def sign_png(image: Image.Image, command: str) -> PngInfo:
    """The metadata that marks ``image`` as an unedited output of ``command``."""
    info = PngInfo()
    info.add_text('Software', f'mmcsseg {command}')
    info.add_text('Digest', compute_digest(image.tobytes()))
    return info


def sign_config(source: bytes, command: str) -> bytes:
    """Python ``source`` below a comment that marks it as an unedited output of ``command``."""
    return f'# Written by mmcsseg {command}, digest {compute_digest(source)}\n'.encode() + source


def sign_onnx(graph: bytes) -> bytes:
    """A serialized ``ModelProto`` with its digest appended as field 6, ``doc_string``."""
    mark = _ONNX_MARK + compute_digest(graph).encode()
    return graph + bytes([6 << 3 | 2, len(mark)]) + mark


def _match_config(path: Path, command: str) -> bool:
    content = path.read_bytes()
    return content == sign_config(content.partition(b'\n')[2], command)


def _match_onnx(path: Path) -> bool:
    content = path.read_bytes()
    if _ONNX_MARK in content:
        return content == sign_onnx(content[: -len(sign_onnx(b''))])
    # torch's exporter records the class of the traced module.
    return b'mmcsseg.models.onnx_graph.Deployed' in content


def _match_mapping(path: Path) -> bool:
    classes = json.loads(path.read_bytes())
    is_verbatim = path.read_bytes() == format_mapping(classes).encode()
    return is_verbatim and classes[0].keys() >= {'name', 'value', 'output', 'colour'}


def format_mapping(classes: list[dict]) -> str:
    """The text of ``classes.json``."""
    return json.dumps(classes, indent=2, ensure_ascii=False) + '\n'


def _list_pickled_strings(path: Path, member_pattern: str) -> list[str]:
    """The strings in a ``torch.save`` archive, in order. Nothing is unpickled."""
    with zipfile.ZipFile(path) as archive:
        (member,) = (name for name in archive.namelist() if re.fullmatch(member_pattern, name))
        operations = list(pickletools.genops(archive.read(member)))
    strings, memo = [], {}
    for (opcode, value, _), (_, next_value, _) in pairwise(operations):
        if opcode.name == 'BINUNICODE':
            memo[next_value] = value  # The next operation stores it under this index.
            strings.append(str(value))
        elif opcode.name.endswith('BINGET') and value in memo:
            strings.append(str(memo[value]))
    return strings


def _match_checkpoint(path: Path) -> bool:
    return ('mmcsseg', 'format') in pairwise(_list_pickled_strings(path, r'.*/data\.pkl'))


def _match_exported_weights(path: Path) -> bool:
    # torch.save names the archive after the file, unless it is given an open file as it is by us.
    strings = _list_pickled_strings(path, r'archive/data\.pkl')
    is_export = strings[:2] == ['meta', 'dataset_meta'] and 'values' in strings
    return is_export and not _match_checkpoint(path)


def _match_overlay(path: Path) -> bool:
    with Image.open(path) as overlay:
        if 'comment' in overlay.info:
            return overlay.info['comment'] == OVERLAY_COMMENT
        # 0.3.0 wrote no comment: an overlay has the size of its mask, plus rows of legend.
        mask_path = path.parent.parent / f'{path.stem}.png'
        with Image.open(mask_path) as mask:
            height = max(1, round(mask.height * min(1, 2048 / max(mask.size))))
        has_legend = overlay.height - height in range(30, overlay.height, 24)
        return has_legend and PREDICTED_MASK.matches(mask_path) is True


def _match_thumbnail(path: Path) -> bool:
    # Its name is a digest of its source's path, so the size is evidence enough.
    with Image.open(path) as image:
        return max(image.size) == THUMBNAIL_SIDE


def _match_plot(path: Path) -> bool:
    with Image.open(path) as image:
        software = image.info['Software']
        has_square_panels = image.height == 440 and image.width % 440 == 0  # The format of 0.3.0.
        return software == 'mmcsseg' or (software.startswith('Matplotlib') and has_square_panels)


_NO_EXPORT = 'exists and is no export, or has been edited'

NEW_FILE = FileKind(lambda path: False, 'exists')
CHECKPOINT = FileKind(_match_checkpoint)
RUN_CONFIG = FileKind(
    lambda path: _match_config(path, 'train'), 'exists and is not from mmcsseg, or has been edited'
)
RESULTS_JSON = define_text_kind(r'\{"format": \d+, "name": ')
RESULTS_TEXT = define_text_kind(r'(?s).*: seed \S+, global batch \S+\nmmcsseg ')
THUMBNAIL = FileKind(_match_thumbnail)
PLOT = FileKind(_match_plot)
REPORT = define_text_kind(r'(?s)\s*<!doctype html>\n.*\n<title>mmcsseg report: ')
MAPPING = FileKind(_match_mapping)
PREDICTED_MASK = define_png_kind('predict')
OVERLAY = FileKind(_match_overlay, 'exists and is not from mmcsseg predict')
EXPORTED_CONFIG = FileKind(
    lambda path: (
        _match_config(path, 'export') or path.read_bytes().startswith(_LEGACY_EXPORT_HEADER)
    ),
    _NO_EXPORT,
)
EXPORTED_WEIGHTS = FileKind(_match_exported_weights, _NO_EXPORT)
EXPORTED_GRAPH = FileKind(_match_onnx, _NO_EXPORT)
