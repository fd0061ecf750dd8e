"""Evaluating an mmseg model after a step, identically in training and in testing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from logging import Logger
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.registry import METRICS
from torch.utils.data import DataLoader

from ...adaptation import Adaptation, SelfAdaptation
from ...datasets import ScenarioData
from ...datasets.dataset_wrappers import StepEvalDataset, build_dataset_meta
from ...datasets.metainfo import get_leaf_configs
from ...datasets.scenario_data import SampleRef
from ...evaluation import StepIoU
from ...evaluation.writers import check_evaluator_outputs
from ...inference.predictor import Predictor
from ...utils.files import compute_data_digest
from ...utils.progress import log_progress
from ...utils.validation import NonNegativeInt, PositiveInt
from ...visualization.thumbnails import save_thumbnail

_NON_PROTOCOL_OPTIONS = ('samples', 'every_step')


@dataclass(frozen=True)
class EvaluationOptions:
    """A config's ``scoring``; docs/training.md describes each option."""

    center_crop: PositiveInt | None = None
    ignore_future: bool = False
    samples: NonNegativeInt = 6
    tiled: bool = False
    every_step: bool = True


class StepEvaluator:
    """Evaluates a model as a config specifies.

    Args:
        config: The whole config, as plain data.
        data: The scenario's datasets.
        split: ``'val'`` or ``'test'``, the prefix of the config's dataloader and evaluator.
    """

    def __init__(self, config: Mapping[str, Any], data: ScenarioData, split: str) -> None:
        self.config, self.data, self.split = config, data, split
        self.options = EvaluationOptions(**config.get('scoring') or {})
        adaptation = config.get('adaptation') if split == 'test' else None
        self.adaptation = Adaptation.from_config(adaptation) if adaptation else None

    def get_protocol(self, step: int) -> dict[str, Any]:
        """Return what must be equal for two runs' metrics up to ``step`` to be comparable."""
        names = [Path(item.image).stem for item in self.data.get_eval_samples(step)]
        protocol = {k: v for k, v in asdict(self.options).items() if k not in _NON_PROTOCOL_OPTIONS}
        if self.adaptation:
            protocol['adaptation'] = asdict(self.adaptation)
        return {
            **protocol,
            'images': compute_data_digest(names),
            'pipeline': compute_data_digest(self._get_pipeline()),
        }

    def check_outputs(self, step: int) -> None:
        """Check the files that the config's metrics will write for the images of ``step``."""
        check_evaluator_outputs(
            self.config.get(f'{self.split}_evaluator'),
            lambda: [
                (item.image, item.source.masks[item.sample_index])
                for item in self.data.get_eval_samples(step)
            ],
        )

    def build_loader(self, step: int) -> DataLoader:
        """Build a loader of the images evaluated after ``step``, divided among the processes."""
        config = self.config[f'{self.split}_dataloader']
        return Runner.build_dataloader({
            **{k: v for k, v in config.items() if k in ('batch_size', 'num_workers')},
            'dataset': self._build_dataset(self.data.get_eval_samples(step), step),
            'sampler': {'type': 'DefaultSampler', 'shuffle': False},
        }, seed=0)  # fmt: skip

    def build_evaluator(self, step: int, dataset_meta: dict) -> Evaluator:
        """Build ``StepIoU``, then the config's metrics except for a plain mIoU, which it replaces."""
        configs = self.config.get(f'{self.split}_evaluator') or []
        others = [
            METRICS.build(metric)
            for metric in ([configs] if isinstance(configs, dict) else configs)
            if metric['type'] != 'IoUMetric'
            or metric.get('output_dir')
            or metric.get('iou_metrics', ['mIoU']) not in (['mIoU'], 'mIoU')
        ]
        evaluator = Evaluator([StepIoU(self.data.scenario, step), *others])
        evaluator.dataset_meta = dataset_meta
        return evaluator

    @torch.no_grad()
    def run(
        self,
        model: torch.nn.Module,
        step: int,
        work_dir: Path,
        logger: Logger,
        call_hook: Callable[..., None],
    ) -> dict[str, Any]:
        """Return the step's entry for the results; only the main process gets a full one.

        Args:
            model: The mmseg model, with the weights of ``step``.
            step: The last step that ``model`` has trained.
            work_dir: The work directory, for thumbnails.
            logger: Where progress is logged.
            call_hook: The runner's ``call_hook``, which is called after each batch.
        """
        loader = self.build_loader(step)
        evaluator = self.build_evaluator(step, build_dataset_meta(self.data.class_metadata))
        predictor = (
            SelfAdaptation(model, self.adaptation, self.config)
            if self.adaptation
            else Predictor(model, tiled=self.options.tiled)
        )
        for i, batch in enumerate(log_progress(loader, logger, f'step {step}  evaluating')):
            outputs = _predict(predictor, batch, needs_logits=len(evaluator.metrics) > 1)
            evaluator.process(outputs, batch)
            call_hook(f'after_{self.split}_iter', batch_idx=i, data_batch=batch, outputs=outputs)
        metrics = evaluator.evaluate(len(loader.dataset))  # type: ignore[arg-type]
        prefix = StepIoU.default_prefix
        others = {k: float(v) for k, v in metrics.items() if not k.startswith(prefix)}
        samples = self.save_thumbnails(predictor, step, work_dir) if is_main_process() else []
        return {
            'step': step,
            **evaluator.metrics[0].step_metrics,
            'other_metrics': others,
            'samples': samples,
        }

    def _get_pipeline(self) -> list[dict]:
        return get_leaf_configs(self.config[f'{self.split}_dataloader']['dataset'])[0]['pipeline']

    def _build_dataset(self, items: Sequence[SampleRef], step: int) -> StepEvalDataset:
        pipeline = self._get_pipeline() if self.data.scenario.val_split else None
        if self.options.center_crop:
            loaders = [t for t in self._get_pipeline() if str(t['type']).startswith('Load')]
            crop = {'type': 'ResizedCenterCrop', 'size': self.options.center_crop}
            pipeline = [*loaders, crop, {'type': 'PackSegInputs'}]
        data, ignore_future = self.data, self.options.ignore_future
        return StepEvalDataset(
            items, data.scenario, step, data.class_metadata, pipeline, ignore_future
        )

    def save_thumbnails(
        self, predictor: Predictor, step: int, work_dir: Path
    ) -> list[dict[str, str]]:
        """Save predictions of the same images after every step: those richest in the latest classes."""
        scenario, count = self.data.scenario, self.options.samples
        last = len(scenario.steps) - 1
        candidates = list(self.data.get_eval_samples(last))
        selected: list[SampleRef] = []
        # A step that is tested alone has no information about later ones, so sample evenly.
        if self.split == 'test':
            selected = candidates[:: max(1, len(candidates) // max(1, count))][:count]
        else:
            for name in scenario.get_seen_classes(last)[::-1][:count]:
                areas = [0 if item in selected else item.count_pixels(name) for item in candidates]
                if any(areas):
                    selected.append(candidates[int(np.argmax(areas))])
        dataset, thumbnails = self._build_dataset(selected, step), []
        for index, item in enumerate(selected):
            packed = dataset[index]
            target = packed['data_samples'].gt_sem_seg.data[0].numpy()
            predicted = predictor(packed['inputs'], target.shape).cpu().numpy()
            image = packed['inputs'].permute(1, 2, 0)[..., :3].numpy()
            palette = dataset.metainfo['palette']
            thumbnails.append(
                save_thumbnail(work_dir, item.image, step, image, target, predicted, palette)
            )
        return thumbnails


def _predict(predictor: Predictor, batch: dict[str, Any], needs_logits: bool) -> list[Any]:
    samples = batch['data_samples']
    if needs_logits or any(sample.get('flip') for sample in samples):
        return predictor.test_step(batch)
    for image, sample in zip(batch['inputs'], samples, strict=True):
        labels = predictor(image, sample.ori_shape[:2], sample.get('img_path'))
        sample.pred_sem_seg = PixelData(data=labels[None].long())
    return samples
