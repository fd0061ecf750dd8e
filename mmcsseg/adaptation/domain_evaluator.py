"""Evaluating one model on whole datasets under different adaptations, with cached results."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger

from ..checkpoint.format import Checkpoint
from ..datasets.dataset_index import build_dataset_index
from ..datasets.dataset_wrappers import StepEvalDataset, get_class_metadata
from ..datasets.io.intensity import select_intensity_range
from ..datasets.metainfo import get_leaf_configs
from ..datasets.scenario_data import SampleRef
from ..evaluation import Calibration, StepIoU
from ..utils.errors import InputError
from ..utils.files import compute_data_digest, compute_file_digest
from ..utils.outputs import write_output
from ..utils.progress import log_progress
from ..utils.provenance import define_text_kind
from .adapter import SelfAdaptation
from .settings import Adaptation

SCORE_CACHE = define_text_kind(r'\{"[0-9a-f]{16}": \{"classECE": ')


class DomainDataset:
    """A named dataset, whose classes are matched by name to those of a checkpoint.

    Attributes:
        images: The path of each image, under the digest of its bytes.
    """

    def __init__(self, name: str, config: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        self.name = name
        sources = [build_dataset_index(c, f'domains.{name}') for c in get_leaf_configs(config)]
        seen_classes = checkpoint.scenario.get_seen_classes(checkpoint.step)
        for source in sources:
            source.intensity_range = select_intensity_range(
                source.intensities, checkpoint.dataset_meta
            )
            if problems := source.find_problems():
                raise problems[0]
            if not source.contains_classes(seen_classes).any():
                raise InputError(
                    f"domains.{name} contains none of the checkpoint's classes, which are matched by "
                    f'name: {", ".join(seen_classes)}.'
                )
        items = [SampleRef(source, i) for source in sources for i in range(len(source.images))]
        class_metadata = get_class_metadata(checkpoint.dataset_meta)
        self.view = StepEvalDataset(items, checkpoint.scenario, checkpoint.step, class_metadata)
        self.images = {compute_file_digest(item.image): item.image for item in items}
        masks = [compute_file_digest(mask) for source in sources for mask in source.masks]
        self.digest = compute_data_digest([config, list(self.images), masks])


class CachedDomainEvaluator:
    """Evaluates a model, and caches each result in a file so that an interrupted protocol resumes.

    Args:
        model: The mmseg model.
        checkpoint: The checkpoint that ``model`` was loaded from.
        identity: Any other data that the results depend on, as part of the cache key.
        path: The cache file.
    """

    def __init__(self, model: Any, checkpoint: Checkpoint, identity: Any, path: Path) -> None:
        self.model, self.checkpoint, self.identity, self.path = model, checkpoint, identity, path
        self._cache = json.loads(path.read_bytes()) if SCORE_CACHE.recognizes(path) else {}

    def __call__(self, domain: DomainDataset, settings: Adaptation) -> dict[str, Any]:
        """Return mIoU, both ECEs, the reliability curve and the seconds per image."""
        key = compute_data_digest([self.identity, domain.digest, asdict(settings)])
        if key not in self._cache:
            predictor = SelfAdaptation(self.model, settings, self.checkpoint.config)
            self._cache[key] = self._evaluate(domain, predictor)
            write_output(self.path, SCORE_CACHE, json.dumps(self._cache))
        return self._cache[key]

    @torch.no_grad()
    def _evaluate(self, domain: DomainDataset, predictor: SelfAdaptation) -> dict[str, Any]:
        iou, calibration = StepIoU(self.checkpoint.scenario, self.checkpoint.step), Calibration()
        evaluator, image_count, seconds = Evaluator([iou, calibration]), len(domain.view), 0.0
        for index in log_progress(range(image_count), MMLogger.get_current_instance(), domain.name):
            batch = {key: [value] for key, value in domain.view[index].items()}
            start_time = time.perf_counter()
            samples = predictor.test_step(batch)
            if predictor.device.type == 'cuda':
                torch.cuda.synchronize()
            seconds += time.perf_counter() - start_time
            evaluator.process(samples, batch)
        metrics = evaluator.evaluate(image_count)
        return {
            **{name: metrics[f'calibration/{name}'] for name in ('classECE', 'pooledECE')},
            'mIoU': iou.step_metrics['all'],
            'curve': calibration.curve,
            'seconds': seconds / image_count,
            'diverged': predictor.diverged,
        }
