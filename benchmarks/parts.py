"""The StructToken head and the body/edge losses, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmcsseg.convert import struct_token_head
from mmcsseg.models import BodyEdgeLoss, HardPixelLoss, PixelCrossEntropy, StructTokenHead
from mmcsseg.ops import pixel_loss

from . import reference_body_edge, reference_struct_token
from .measure import DEVICE, ON_GPU, compare_implementations


def _benchmark_backward(
    name: str,
    losses: Sequence[Callable[[], Tensor]],
    inputs: list[Tensor],
    tolerance: float,
    gradients: bool = True,
) -> str:
    def run_backward(compute_loss: Callable[[], Tensor]) -> list[Tensor]:
        for x in inputs:
            x.grad = None
        value = compute_loss()
        value.backward()
        return [value.detach(), *(x.grad for x in inputs if gradients)]

    functions = (partial(run_backward, loss) for loss in losses)
    return compare_implementations(name, functions, tolerance, min_seconds=3)


def _benchmark_head(variant: str, classes: int, shape: tuple[int, ...], half: bool) -> str:
    torch.manual_seed(0)
    _, width, *size = shape
    reference = reference_struct_token.Head(variant, classes, width, size).to(DEVICE)
    optimized = StructTokenHead(
        width, width, num_classes=classes, variant=variant, token_size=size, drop_path_rate=0
    ).to(DEVICE)
    optimized.load_state_dict(struct_token_head(reference.state_dict()))
    x = torch.randn(shape, device=DEVICE, requires_grad=True)

    def compute_loss(head: torch.nn.Module, inputs: object) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, half):
            return head(inputs).float().square().mean()

    precision = 'bfloat16' if half else 'float32'
    name = f'{variant.upper()} head, {classes} classes, {"x".join(map(str, shape))}, {precision}'
    losses = (lambda: compute_loss(reference, x), lambda: compute_loss(optimized, [x]))
    # With random weights attention is so sharp that rounding moves bfloat16 gradients by tenths.
    return _benchmark_backward(
        name, losses, [x], 1e-2 if half or ON_GPU else 1e-3, gradients=not half
    )


def benchmark_struct_token() -> Iterator[str]:
    """ViT-T's heads on ADE20K first, then other sizes."""
    batch = 16 if ON_GPU else 2
    for half in (False, True):
        for variant in ('cse', 'sse', 'pwe'):
            yield _benchmark_head(variant, 150, (batch, 192, 32, 32), half)
    yield _benchmark_head('pwe', 150, (batch if ON_GPU else 1, 768, 32, 32), ON_GPU)
    yield _benchmark_head('pwe', 19, (1, 96, 23, 41), False)


def compute_neck_loss(
    logits: Tensor, body: Tensor, edge: Tensor, labels: Tensor, num_old: int = 0, **options: bool
) -> Tensor:
    """The sum of the neck's four losses, as training computes them."""
    cross_entropy = PixelCrossEntropy(logits, labels, num_old, align_corners=True)
    losses = BodyEdgeLoss(**options)(cross_entropy, body, edge)
    return sum(losses.values(), pixel_loss(logits, cross_entropy.take_targets(HardPixelLoss())))


def _benchmark_neck_losses(batch: int, classes: int, size: tuple[int, int]) -> str:
    torch.manual_seed(0)
    blobs = F.interpolate(torch.randn(batch, classes + 1, 12, 12), size, mode='bilinear')
    labels = blobs.argmax(1).to(DEVICE)
    labels.masked_fill_(labels == classes, 255)
    logits = [
        (2 * torch.randn(batch, n, size[0] // stride, size[1] // stride, device=DEVICE)).requires_grad_()
        for n, stride in ((classes, 4), (classes, 8), (1, 4))
    ]  # fmt: skip
    losses = (
        lambda: reference_body_edge.total_loss(*logits, labels),
        lambda: compute_neck_loss(*logits, labels),
    )
    name = f'Body/edge targets and losses, {classes} classes, {batch}x{size[0]}x{size[1]}'
    return _benchmark_backward(name, losses, logits, 1e-2)


def benchmark_body_edge() -> Iterator[str]:
    """A Cityscapes crop first, then other sizes."""
    yield _benchmark_neck_losses(1, 19, (832, 832))
    yield _benchmark_neck_losses(1, 150, (512, 512))
    yield _benchmark_neck_losses(4, 3, (193, 321))
