"""The two losses, forward and backward."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mmcsseg import ops
from mmcsseg.models import PooledCubeLoss

from . import reference_rcil
from .measure import DEVICE, ON_GPU, compare_implementations

LAYOUTS = {'NCHW': torch.contiguous_format, 'channels-last': torch.channels_last}
Loss = Callable[[list[Tensor], list[Tensor]], Tensor]


def _benchmark_loss(
    name: str, baseline: Loss, optimized: Loss, shapes: list[tuple], layout: str, num_new: int = 0
) -> str:
    """Time both losses on random maps, in half precision on a GPU. The baseline's maps are NCHW."""
    torch.manual_seed(0)
    student = [torch.randn(shape, device=DEVICE).relu().bfloat16() for shape in shapes]
    teacher = [(x + torch.randn_like(x) / 4).relu() for x in student]
    teacher[-1] = teacher[-1][:, : shapes[-1][1] - num_new]

    def bind_inputs(loss: Loss, half_dtype: torch.dtype, layout: str) -> Callable[[], list[Tensor]]:
        dtype = half_dtype if ON_GPU else torch.float32
        s, t = (
            [x.to(dtype).contiguous(memory_format=LAYOUTS[layout]) for x in maps]
            for maps in (student, teacher)
        )
        s = [x.detach().requires_grad_() for x in s]

        def run_backward() -> list[Tensor]:
            value = loss(s, t) * 1024  # Loss scaling keeps float16 gradients from underflowing.
            return [value.detach(), *torch.autograd.grad(value, s)]

        return run_backward

    settings = ((baseline, torch.float16, 'NCHW'), (optimized, torch.bfloat16, layout))
    functions = (bind_inputs(*setting) for setting in settings)
    return compare_implementations(name, functions, 2e-2 if ON_GPU else 1e-3, min_seconds=1)


def benchmark_pooled_cube() -> Iterator[str]:
    """The six distilled maps of ResNet-101 at 512x512."""
    batch, weights = 24 if ON_GPU else 2, (1e-2, 5e-4, 1e-2, 5e-4)
    feature_shapes = [(256, 128), (512, 64), (1024, 32), (2048, 32), (256, 32), (17, 32)]
    yield _benchmark_loss(
        f'Pooled-cube loss, batch {batch}',
        lambda s, t: reference_rcil.pooled_cube_loss(s, t, weights),
        PooledCubeLoss(*weights),
        [(batch, channels, side, side) for channels, side in feature_shapes],
        'channels-last',
        num_new=1,
    )


def benchmark_spatial_shapes() -> Iterator[str]:
    """``ops.pooled_cube_spatial`` alone, on shapes that no shipped config uses."""
    for index, shape in enumerate([
        (1, 3, 25, 25), (1, 16, 25, 25), (2, 151, 25, 25), (1, 512, 27, 45), (2, 64, 49, 49),
        (2, 128, 64, 64), (1, 96, 97, 97), (1, 64, 193, 193), (1, 24, 25, 301), (1, 4, 769, 769),
    ]):  # fmt: skip
        layout = list(LAYOUTS)[index % 2]
        yield _benchmark_loss(
            f'Spatial term, {"x".join(map(str, shape))}, {layout}',
            lambda s, t: reference_rcil.pooled_cube_spatial(s[0].float(), t[0].float()),
            lambda s, t: ops.pooled_cube_spatial(s[0], t[0]),
            [shape],
            layout,
        )


def benchmark_pixel_loss() -> Iterator[str]:
    """ADE20K's 101 + 10 classes first, then other sizes."""
    yield _benchmark_pixel_shape(
        24 if ON_GPU else 2, 101, 10, (32, 32), (512, 512), 'channels-last'
    )
    yield _benchmark_pixel_shape(1, 2, 1, (49, 49), (769, 769), 'NCHW')
    yield _benchmark_pixel_shape(1, 146, 5, (49, 49), (769, 769), 'channels-last')
    yield _benchmark_pixel_shape(2, 16, 1, (94, 125), (375, 500), 'NCHW')
    yield _benchmark_pixel_shape(2, 16, 5, (97, 61), (97, 61), 'channels-last')


def _benchmark_pixel_shape(
    batch: int, old: int, new: int, logit_size: tuple, size: tuple, layout: str
) -> str:
    labels = torch.randint(old + new, (batch, *size), device=DEVICE)
    step_labels = labels.masked_fill(labels < old, ops.ANY_OLD).byte()

    def baseline(student: list[Tensor], teacher: list[Tensor]) -> Tensor:
        z, q = (reference_rcil.upsample(x[0], size).float() for x in (student, teacher))
        cross_entropy = reference_rcil.unbiased_cross_entropy(z, labels, old)
        return cross_entropy + 100 * reference_rcil.unbiased_distillation(z, q)

    def optimized(student: list[Tensor], teacher: list[Tensor]) -> Tensor:
        return ops.pixel_loss(
            student[0], ops.PixelTargets(size, old, step_labels, 1, teacher[0], 100)
        )

    name = f'Upsampling + CE + KD, {old + new} classes, {batch}x{size[0]}x{size[1]}, {layout}'
    return _benchmark_loss(
        name, baseline, optimized, [(batch, old + new, *logit_size)], layout, new
    )
