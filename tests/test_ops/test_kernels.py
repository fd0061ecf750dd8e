"""Each kernel against its reference: on a GPU if there is one, else in Triton's interpreter."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, compute_value_and_gradient, run_python

from mmcsseg import ops

pytest.importorskip('triton')

import triton
import triton.language as tl

from mmcsseg.ops import backend, pixel_loss_kernel, pooled_cube_kernel

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
DTYPES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def reset_guard(monkeypatch):
    monkeypatch.setattr(backend, '_verified_specializations', set())
    monkeypatch.setattr(backend, '_disabled_kernels', set())


def assert_kernel_matches(kernel, function, x, monkeypatch):
    monkeypatch.setenv('MMCSSEG_KERNELS', '0')
    expected = compute_value_and_gradient(function, x)
    calls, evaluate = [], kernel.evaluate
    monkeypatch.setattr(kernel, 'evaluate', lambda *a, **k: calls.append(1) or evaluate(*a, **k))
    monkeypatch.setenv('MMCSSEG_KERNELS', '1')
    actual = compute_value_and_gradient(function, x)
    assert calls and not backend._disabled_kernels
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == b.dtype
        torch.testing.assert_close(a, b, rtol=0, atol=DTYPES[x.dtype] * float(b.abs().max()) + 1e-7)


CUBE_CASES = [
    ((2, 3, 5, 7), (1, 0.5), torch.float32),
    ((1, 2, 18, 3), (1, 0), torch.float16),
    ((1, 1, 2, 201), (1, 1), torch.float32),
    ((3, 70, 1, 2), (0, 1), torch.bfloat16),
    ((1, 35, 3, 34), (0.3, 1), torch.float32),
]
# Triton's interpreter takes a tenth of a second for each row of a map.
CUBE_CASES += [
    pytest.param(shape, (1, 1), dtype, marks=pytest.mark.cuda)
    for shape in [(2, 5, 135, 70), (3, 80, 33, 201)]
    for dtype in DTYPES
]


@pytest.mark.parametrize(('shape', 'weights', 'dtype'), CUBE_CASES)
def test_pooled_cube_kernel_matches_reference(shape, weights, dtype, monkeypatch):
    torch.manual_seed(0)
    student, teacher = (torch.randn(shape).to(DEVICE, dtype) for _ in 'st')
    teacher[1:2] = student[1:2]
    monkeypatch.setattr(pooled_cube_kernel, '_MAX_CHUNK_ELEMENTS', 2 * student[0].numel())
    assert_kernel_matches(
        pooled_cube_kernel, lambda s: ops.pooled_cube(s, teacher, *weights), student, monkeypatch
    )


@pytest.mark.parametrize('seed', range(18))
def test_pixel_loss_kernel_matches_reference(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    dtype = list(DTYPES)[seed % 3]
    num_old, num_new = [(16, 1), (0, 5), (101, 10), (3, 0), (1, 2), (4, 4)][seed // 3]
    small = rng.integers(1, 4, 2)
    size = int(rng.integers(2, 12)), int(small[1] * rng.uniform(4, 21))
    logits = (torch.randn(2, num_old + num_new, *small) * 5).to(DEVICE, dtype)
    teacher = (torch.randn(2, num_old, *small) * 5).to(DEVICE, dtype)
    choices = torch.tensor([0, num_old + num_new - 1, ops.ANY_OLD, ops.IGNORE], dtype=torch.uint8)
    labels = choices[torch.randint(4, (2, *size))].to(DEVICE)
    targets = ops.PixelTargets(
        size,
        num_old,
        labels=None if num_old > 1 and seed % 5 == 4 else labels,
        label_weight=torch.rand(2, *size, device=DEVICE) if seed % 3 else 0.5,
        teacher=teacher if num_old and seed % 5 != 1 else None,
        distill_weight=10,
        unbiased=seed % 4 != 3,
        align_corners=bool(seed % 2),
        spare_new=seed % 4 > 1,
    )
    assert_kernel_matches(
        pixel_loss_kernel, lambda z: ops.pixel_loss(z, targets), logits, monkeypatch
    )


def test_dispatch_uses_the_reference_for_unsupported_input(monkeypatch):
    monkeypatch.setenv('MMCSSEG_KERNELS', '1')
    for kernel in (pixel_loss_kernel, pooled_cube_kernel):
        monkeypatch.setattr(kernel, 'evaluate', None)
    x = torch.randn(1, 3, 4, 4, device=DEVICE)
    assert ops.pooled_cube_spatial(x.double(), 2 * x.double()) > 0
    assert ops.unbiased_distillation(x, x[:, :2]) > 0
    assert not backend._disabled_kernels


def compute_pixel_loss(logits):
    labels = torch.arange(8 * 8, device=DEVICE).remainder(3).view(1, 8, 8).expand(2, -1, -1)
    return ops.unbiased_cross_entropy(logits, labels, 1)


def compute_cube_loss(student):
    return ops.pooled_cube(student, torch.ones_like(student), 1, 1)


def scale_gradient(evaluate, *arguments):
    value, gradient = evaluate(*arguments)
    return value, gradient * 1.05


def raise_compile_error(evaluate, *arguments):
    raise RuntimeError('Failed to find C compiler')


LOSSES = [(pixel_loss_kernel, compute_pixel_loss), (pooled_cube_kernel, compute_cube_loss)]


@pytest.mark.parametrize(('kernel', 'loss'), LOSSES)
@pytest.mark.parametrize('fault', [scale_gradient, raise_compile_error])
def test_guard_replaces_a_faulty_kernel_and_logs_once(kernel, loss, fault, monkeypatch, caplog):
    x = torch.randn(2, 3, 2, 2, device=DEVICE)
    monkeypatch.setenv('MMCSSEG_KERNELS', '0')
    expected = compute_value_and_gradient(loss, x)
    monkeypatch.setenv('MMCSSEG_KERNELS', '1')
    monkeypatch.setattr(kernel, 'evaluate', partial(fault, kernel.evaluate))
    for _ in range(2):
        torch.testing.assert_close(compute_value_and_gradient(loss, x), expected, rtol=0, atol=0)
    assert caplog.text.count(kernel.__name__.rpartition('.')[2] + ', which failed') == 1


@pytest.mark.skipif(DEVICE == 'cuda', reason='a compiled kernel keeps the code that it first saw')
def test_guard_detects_wrong_triton_code_where_student_equals_teacher(monkeypatch, caplog):
    @triton.jit
    def load_wrong_difference(student, teacher, offsets, mask):
        return tl.load(teacher + offsets, mask, 0.0) - tl.load(student + offsets, mask, 0.0)

    monkeypatch.setenv('MMCSSEG_KERNELS', '1')
    monkeypatch.setattr(pooled_cube_kernel, '_load_difference', load_wrong_difference)
    assert compute_cube_loss(torch.ones(2, 3, 2, 2, device=DEVICE)) == 0
    assert 'relative error' in caplog.text


@pytest.mark.parametrize(('kernel', 'loss'), LOSSES)
def test_guard_verifies_once_per_dtype_and_keeps_the_random_state(kernel, loss, monkeypatch):
    monkeypatch.setenv('MMCSSEG_KERNELS', '1')
    batch_sizes, evaluate = [], kernel.evaluate
    monkeypatch.setattr(
        kernel, 'evaluate', lambda x, *rest: batch_sizes.append(len(x)) or evaluate(x, *rest)
    )
    x = torch.randn(2, 3, 2, 2, device=DEVICE)
    get_state = torch.cuda.get_rng_state if x.is_cuda else torch.get_rng_state
    state = get_state()
    for dtype in (torch.float32, torch.float32, torch.float16):
        loss(x.to(dtype))
    assert batch_sizes == [1, 2, 2, 1, 2]
    assert torch.equal(get_state(), state)


@pytest.mark.cuda
def test_kernels_are_the_default_on_cuda(monkeypatch):
    monkeypatch.delenv('MMCSSEG_KERNELS', raising=False)
    compute_cube_loss(torch.randn(2, 3, 2, 2, device='cuda'))
    assert backend._verified_specializations


def test_kernels_compile_for_sm_90(monkeypatch):
    monkeypatch.delenv('TRITON_INTERPRET', raising=False)
    assert run_python(ROOT / 'tests/compile_kernels.py').stdout.count('sm_90') == 8


@pytest.mark.cuda
@pytest.mark.parametrize('dtype', DTYPES)
def test_kernels_match_reference_at_training_size(dtype, monkeypatch):
    student, teacher = (
        torch.randn(12, 256, 128, 128, device='cuda').relu().to(dtype) for _ in 'st'
    )
    assert_kernel_matches(
        pooled_cube_kernel, lambda s: ops.pooled_cube(s, teacher, 1, 1), student, monkeypatch
    )
    logits, labels = student[:, :111, :32, :32], torch.randint(111, (12, 512, 512), device='cuda')
    targets = ops.PixelTargets((512, 512), 101, labels, teacher=teacher[:, :101, :32, :32])
    assert_kernel_matches(
        pixel_loss_kernel, lambda z: ops.pixel_loss(z, targets), logits, monkeypatch
    )
