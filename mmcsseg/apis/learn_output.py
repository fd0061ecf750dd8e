"""When ``learn`` may replace a checkpoint. A step cannot be repeated once its images are gone."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..checkpoint.format import Checkpoint
from ..datasets.io.images import list_images
from ..utils.errors import InputError
from ..utils.files import compute_data_digest
from ..utils.outputs import check_outputs, lock_output, resolve_output
from ..utils.provenance import CHECKPOINT
from .directory_dataset import Folder


@contextmanager
def lock_checkpoint(out: Path, inputs: Iterable[object]) -> Iterator[None]:
    """Check ``out`` and keep other runs from it. ``--from`` must be read inside this context."""
    check_outputs({out: CHECKPOINT}, inputs)
    with lock_output(out, out.with_name(f'.{out.name}.lock'), '--out'):
        yield


def check_nothing_lost(
    out: Path,
    start: str | Path | None,
    old: Checkpoint | None,
    data: Folder,
    image_digests: Collection[str],
    classes: Collection[str],
) -> None:
    """Reject an ``out`` that holds classes or training examples which the new model would lack.

    Args:
        out: The checkpoint to write.
        start: The path of ``old``.
        old: The checkpoint that the new model builds on.
        data: The data of the new step.
        image_digests: Its images, from :func:`list_image_digests`.
        classes: The classes of the new model.
    """
    path = resolve_output(out)
    if not CHECKPOINT.recognizes(path) or (start and path.samefile(Path(start).expanduser())):
        return
    existing = Checkpoint.load(path)
    remedy = f'add --from {out} to build on it, or delete it, or choose another --out.'
    kept = (*classes, existing.scenario.background)  # The background may be spelled otherwise.
    if lost := [name for name in existing.get_mask_values() if name not in kept]:
        raise InputError(f'{out} knows {", ".join(lost)}, which the new model would not: {remedy}')
    # Each step's training time is inherited by later checkpoints, and so identifies an ancestor.
    durations = existing.results.seconds.items()
    is_ancestor = old and durations and durations <= old.results.seconds.items()
    dataset = (existing.config.get('train_dataloader') or {}).get('dataset') or {}
    # An annotation file selects the images, as a split file does.
    keys = ('images', 'split', 'masks') if Path(data.masks).is_file() else ('images', 'split')
    is_repeated = existing.step == (old.step + 1 if old else 0) and all(
        _resolve_path(dataset.get(key)) == _resolve_path(getattr(data, key)) for key in keys
    )
    has_same_images = set(existing.config.get('image_digests', ())) <= set(image_digests)
    if not (is_ancestor or (is_repeated and has_same_images)):
        raise InputError(
            f'{out} has learned from examples in its step {existing.step} that the new model '
            f'would not have: {remedy}'
        )


def list_image_digests(data: Folder) -> list[str]:
    """Identify each image by its name and size, to detect a directory that was filled anew."""
    return [
        compute_data_digest([p.name, p.stat().st_size])
        for p in list_images(data.images)
        if p.exists()
    ]


def _resolve_path(path: str | Path | None) -> str | None:
    return os.path.realpath(path) if path else None
