"""A whole RCIL iteration of a later step, with the data already on the device."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmcsseg import apis
from mmcsseg.continual import Learner, parse_scenario
from mmcsseg.engine.compilation import compile_blocks
from mmcsseg.engine.optimizers import StepSchedule, build_optimizer, get_half_dtype
from mmcsseg.models import RCConv
from mmcsseg.models.utils.module_replacement import replace_module

from . import reference_rcil
from .measure import (
    DEVICE,
    ON_GPU,
    compute_relative_difference,
    format_dtype,
    format_row,
    measure_call,
)


class ReferenceRCConv(nn.Module):
    """A direct implementation of an RC block: both branches always run, and η is sampled on the host."""

    def __init__(self, block: RCConv) -> None:
        super().__init__()
        self.a, self.b, self.drop_path = block.a, block.b, block.drop_path

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.a(x), self.b(x)
        if not (self.training and self.drop_path):
            return (a + b) / 2
        uniform = torch.rand(1, a.shape[1], 1, 1)
        eta = torch.where(uniform < 0.66, (uniform < 0.33).float(), 0.5).to(a)
        return eta * a + (1 - eta) * b


def make_reference_copy(model: nn.Module) -> Any:
    """Return a copy of ``model`` in NCHW, with :class:`ReferenceRCConv` blocks."""
    model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    for name, module in list(model.named_modules()):
        if isinstance(module, RCConv):
            replace_module(model, name, ReferenceRCConv(module))
    return model


@torch.no_grad()
def initialize_statistics(model: nn.Module) -> None:
    """Random weights need real statistics, and damped residuals, to behave as trained ones do."""
    norms = {n: m for n, m in model.named_modules() if hasattr(m, 'running_mean')}
    for name, norm in norms.items():
        norm.momentum = None
        if name.endswith('bn3'):
            norm.weight.fill_(0.2)
    model.train()
    model(torch.randn(4, 3, 192, 192, device=DEVICE))
    for norm in norms.values():
        norm.momentum = 0.1


class ReferenceStep:
    """The published VOC recipe, with float16 autocast on a GPU."""

    def __init__(self, student: nn.Module, teacher: nn.Module, half: bool) -> None:
        self.student = make_reference_copy(student).train()
        self.teacher = make_reference_copy(teacher).eval()
        trained = [p for p in self.student.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trained, 1e-3, 0.9, weight_decay=1e-4, nesterov=True)
        self.half = half and ON_GPU
        self.scaler = torch.amp.GradScaler(enabled=self.half)

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.float16, self.half):
            with torch.no_grad():
                teacher = self._extract_features(self.teacher, images)
            student = self._extract_features(self.student, images)
            z, q = (
                reference_rcil.upsample(features[-1], labels.shape[1:])
                for features in (student, teacher)
            )
            loss = (
                reference_rcil.unbiased_cross_entropy(z, labels, q.shape[1])
                + 100 * reference_rcil.unbiased_distillation(z, q)
                + reference_rcil.pooled_cube_loss(student, teacher, (1e-2, 5e-4, 1e-2, 5e-4))
            )
        return reference_rcil.step_optimizer(loss, self.optimizer, self.scaler)

    @staticmethod
    def _extract_features(model: Any, images: Tensor) -> list[Tensor]:
        stages = model.backbone(images)
        features = model.decode_head._forward_feature(stages)
        return [*stages, features, model.decode_head.conv_seg(features)]


class IterationBenchmark:
    """The learner and the reference implementation at the start of step 1, with equal weights and data."""

    def __init__(
        self, depth: int, num_old: int, num_new: int, batch: int, size: tuple[int, int], half: bool,
        drop_path: bool = True,
    ) -> None:  # fmt: skip
        init_default_scope('mmseg')
        torch.manual_seed(0)
        config = apis.load_config('mmcsseg::voc/rcil_r101_15-1.py', {
            'model.backbone.depth': depth,
            'model.decode_head.in_channels': 512 if depth == 18 else 2048,
            'model.decode_head.num_classes': num_old + num_new,
            'method.rc_blocks.drop_path': drop_path,
            'optim_wrapper.type': 'AmpOptimWrapper' if half else 'OptimWrapper',
        })  # fmt: skip
        names = ['background', *map(str, range(1, num_old + num_new))]
        scenario = parse_scenario(names, f'{num_old - 1}-{num_new}')
        model = revert_sync_batchnorm(MODELS.build(config.model))
        self.learner = Learner(
            model, scenario, config.method, get_half_dtype(config.optim_wrapper, DEVICE)
        ).to(DEVICE)
        self.learner.initialize_model()
        self.learner.begin_step()
        images = torch.randint(256, (batch, *size, 3), dtype=torch.uint8, device=DEVICE)
        labels = torch.randint(num_old - 1, num_old + num_new, (batch, *size), device=DEVICE)
        self.labels = labels.masked_fill(labels < num_old, 0)
        self.batch = {'images': images, 'labels': self.labels.byte()}
        self.images = self.learner.data_preprocessor(self.batch)['images'].contiguous()
        initialize_statistics(model)
        if batch == 1:  # Neither implementation can compute batch statistics after global pooling.
            pool = model.decode_head.image_pool[1]
            setattr(pool, pool.norm_name, nn.Identity())
        self.learner.end_step()

        teacher, start_time = copy.deepcopy(model), time.perf_counter()
        self.learner.begin_step()
        self.optimizer = build_optimizer(
            self.learner, config.optim_wrapper, StepSchedule.from_config(config, 1)
        )
        self.transition_seconds = time.perf_counter() - start_time
        self.learner.train()
        self.reference = ReferenceStep(model, teacher, half)

    def ours(self) -> Tensor:
        """One iteration; returns its loss."""
        return self.learner.train_step(self.batch, self.optimizer)['loss'].detach()

    def baseline(self) -> Tensor:
        """One iteration; returns its loss."""
        return self.reference(self.images, self.labels)


def _compare_iterations(
    depth: int, old: int, new: int, batch: int, size: tuple[int, int], half: bool = True
) -> Iterator[str]:
    """Check the first loss without drop-path, whose random samples differ, and then time with it."""
    benchmark = IterationBenchmark(depth, old, new, batch, size, half, drop_path=False)
    difference = compute_relative_difference(
        [benchmark.baseline()], [benchmark.ours()], 2e-2 if half else 1e-3
    )
    for module in (*benchmark.learner.modules(), *benchmark.reference.student.modules()):
        if isinstance(module, RCConv | ReferenceRCConv):
            module.drop_path = True
    baseline = measure_call(benchmark.baseline, min_seconds=3)
    del benchmark.reference
    precision = format_dtype(benchmark.learner.half_dtype)
    name = f'Iteration, ResNet-{depth}, {old} + {new} classes, {batch}x{size[0]}x{size[1]}, {precision}'
    yield format_row(name, baseline, measure_call(benchmark.ours, min_seconds=5), difference)
    if ON_GPU and depth == 101:
        with compile_blocks(benchmark.learner, {}):
            benchmark.ours()
            yield format_row(
                f'{name}, compiled', baseline, measure_call(benchmark.ours), difference
            )


def benchmark_iteration() -> Iterator[str]:
    """The published settings on a GPU; ResNet-50 on a CPU."""
    if ON_GPU:
        yield from _compare_iterations(101, 16, 1, 24, (512, 512))
        yield from _compare_iterations(101, 101, 10, 24, (512, 512))
    else:
        yield from _compare_iterations(50, 16, 1, 2, (512, 512))
        yield from _compare_iterations(50, 16, 1, 2, (512, 512), half=False)


def benchmark_iteration_shapes() -> Iterator[str]:
    """Sizes that no shipped config uses, in float32."""
    yield from _compare_iterations(18, 2, 1, 1, (769, 769), half=False)
    yield from _compare_iterations(18, 146, 5, 2, (321, 193), half=False)
    yield from _compare_iterations(18, 16, 1, 2, (65, 97), half=False)


def benchmark_step_transition() -> Iterator[str]:
    """Time copying the teacher, adding classes, consolidating and building the optimizer."""
    seconds = IterationBenchmark(101, 16, 1, 2, (64, 64), half=True).transition_seconds
    yield f'| Step boundary, ResNet-101 | - | {seconds:.2f} s | - | - | - |'
