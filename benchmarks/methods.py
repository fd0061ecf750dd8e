"""Every method's iteration, PLOP against its reference implementation, and score fusion's stages."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS
from torch import Tensor

from mmcsseg import apis
from mmcsseg.continual import Learner, PassStage, parse_scenario
from mmcsseg.continual.feature_cache import FeatureCache
from mmcsseg.continual.fusion_search import FusionSearch
from mmcsseg.engine.optimizers import StepSchedule, build_optimizer, get_half_dtype
from mmcsseg.inference.predictor import Predictor

from . import reference_plop
from .iteration import initialize_statistics, make_reference_copy
from .measure import (
    DEVICE,
    ON_GPU,
    Timing,
    compute_relative_difference,
    format_dtype,
    format_row,
    measure_call,
)

DEPTH, BATCH, SIDE = (101, 24, 512) if ON_GPU else (18, 8, 256)
METHODS = ('lwf', 'ilt', 'mib', 'ewf', 'plop', 'rcil', 'star', 'recommended', 'score_fusion')
CUTS = ('backbone.layer4', 'decode_head', 'decode_head.conv_seg')


class MethodBenchmark:
    """A method at the start of a later step of VOC 15-1, with one batch on the device."""

    def __init__(
        self, method: str, half: bool = True, step: int = 1, model: Mapping[str, Any] | None = None,
        depth: int = DEPTH, shape: tuple[int, int, int] = (BATCH, SIDE, SIDE),
    ) -> None:  # fmt: skip
        init_default_scope('mmseg')
        torch.manual_seed(0)
        config = apis.load_config(f'mmcsseg::_base_/methods/{method}.py')
        config.optim_wrapper = apis.load_config('mmcsseg::_base_/schedules/mini.py').optim_wrapper
        network = apis.load_config(f'mmcsseg::_base_/models/deeplabv3_r{depth}.py').model
        model_type = 'FusedEncoderDecoder' if method == 'score_fusion' else 'EncoderDecoder'
        network.update(model or {}, type=model_type)
        self.learner = learner = Learner(
            revert_sync_batchnorm(MODELS.build(network)),
            parse_scenario(['background', *map(str, range(1, 21))], '15-1'),
            config.method,
            get_half_dtype(config.optim_wrapper, DEVICE) if half else None,
        ).to(DEVICE)
        learner.initialize_model()
        initialize_statistics(learner.model)
        images = torch.randint(256, (*shape, 3), dtype=torch.uint8, device=DEVICE)
        coarse = torch.randint(16, (shape[0], 1, 8, 8), device=DEVICE).byte()
        labels = F.interpolate(coarse, shape[1:])[:, 0]
        self.batch = {'images': images, 'labels': labels}
        self.images = learner.data_preprocessor(self.batch)['images']
        for index in range(step + 1):
            self.teacher = copy.deepcopy(learner.model)
            learner.begin_step()
            if index:
                self.batch['labels'] = ((labels > 12) * (15 + index)).byte()
            self.passes = [s for s in learner.stages() if isinstance(s, PassStage)]
            for stage in self.passes:
                self.observe(stage)
                stage.finish()
        learner.prepare_training()
        # At a real learning rate, random weights on one repeated batch may diverge.
        self.optimizer = build_optimizer(learner, config.optim_wrapper, StepSchedule(lr_mult=1e-4))
        learner.train()

    @torch.no_grad()
    def observe(self, stage: PassStage) -> None:
        """One batch of a pass."""
        self.learner.eval()
        with stage.watching():
            stage.observe(
                self.learner.forward_for_statistics(self.images, self.batch['labels'], stage.early)
            )

    def __call__(self) -> Tensor:
        return self.learner.train_step(self.batch, self.optimizer)['loss'].detach()


def benchmark_methods() -> Iterator[str]:
    """Each method's iteration, against fine-tuning's."""
    baseline = measure_call(MethodBenchmark('finetune'), min_seconds=4)
    for method in METHODS:
        yield format_row(
            f'Iteration of `{method}` (baseline: fine-tuning)',
            baseline,
            measure_call(MethodBenchmark(method)),
        )


def benchmark_plop() -> Iterator[str]:
    """The published recipe against its reference implementation, and the threshold pass against inference."""
    depth, shape = (101, (24, 512, 512)) if ON_GPU else (50, (2, 512, 512))
    for half in (True,) if ON_GPU else (True, False):
        optimized = MethodBenchmark('plop_published', half, depth=depth, shape=shape)
        learner = optimized.learner
        reference = partial(
            reference_plop.Step(
                make_reference_copy(learner.model), make_reference_copy(optimized.teacher), ON_GPU
            ),
            optimized.images.contiguous(),
            optimized.batch['labels'].long(),
            learner.parts['labels'].thresholds,
        )
        difference = compute_relative_difference(
            [reference()], [optimized()], 5e-2 if half else 1e-3
        )
        precision = format_dtype(learner.half_dtype)
        name = f'PLOP iteration, ResNet-{depth}, {"x".join(map(str, shape))}, {precision}'
        yield format_row(name, measure_call(reference), measure_call(optimized), difference)

        predictor = Predictor(optimized.teacher, learner.half_dtype)
        images = optimized.batch['images'].permute(0, 3, 1, 2)
        inference = measure_call(lambda p=predictor, x=images: [p(image) for image in x])
        threshold_pass = measure_call(partial(optimized.observe, optimized.passes[0]))
        yield format_row(
            f'Its threshold pass, {precision} (baseline: predicting)', inference, threshold_pass
        )


def benchmark_score_fusion() -> Iterator[str]:
    """Stage I and prediction for each size of branch, and the search on the fifth step."""
    finetuning = MethodBenchmark('finetune')
    baseline, image = (
        measure_call(finetuning, min_seconds=4),
        finetuning.batch['images'][0].permute(2, 0, 1),
    )
    base = measure_call(partial(Predictor(finetuning.teacher), image), min_seconds=1)
    for cut in CUTS:
        step = MethodBenchmark('score_fusion', step=5, model={'cut': cut})
        model, iteration = step.learner.model, measure_call(step)
        yield format_row(f'Stage I, cut at `{cut}` (baseline: fine-tuning)', baseline, iteration)
        fused = measure_call(partial(Predictor(model), image), min_seconds=1)
        added = sum(parameter.numel() for parameter in model.branches[0].parameters())
        one_branch = Timing(base.seconds + (fused.seconds - base.seconds) / 5)
        yield format_row(f'Predicting with one such branch, {added:,} parameters', base, one_branch)
        if cut == 'decode_head':
            search = measure_call(partial(_run_search, model.fusion))
            name = 'Search of 36 pairs at step 5 (baseline: a stage I of 100 iterations)'
            yield format_row(name, Timing(100 * iteration.seconds), search)


@torch.no_grad()
def _run_search(layer: Any) -> None:
    """Run the search on as many feature vectors as 200 images provide."""
    image = torch.arange(200, device=DEVICE).repeat_interleave(256)
    logits, features = (torch.randn(len(image), n, device=DEVICE) for n in layer.cross.shape)
    allowed = F.one_hot(torch.randint_like(image, layer.num_classes)).bool()
    cache = FeatureCache(logits, features, allowed, image % 6, image, image % 6, image * 0 + 1.0)
    grid = [step / 5 for step in range(6)]
    FusionSearch().fit(layer, cache, (grid, grid), 0.2, [list(range(1, 21))], 'balanced')
