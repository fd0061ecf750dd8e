import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import compute_value_and_gradient

from benchmarks import reference_rcil
from mmcsseg import ops
from mmcsseg.models import PooledCubeLoss

EXACT = {'rtol': 1e-9, 'atol': 1e-12}
DEVICES = ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)]


@pytest.mark.parametrize('case', [0, 1])
@pytest.mark.parametrize('term', ['spatial', 'channel'])
def test_pooled_cube_terms_match_released_code(reference, case, term):
    data = reference(f'pcd_map.{case}')
    function = getattr(ops, f'pooled_cube_{term}')
    actual = compute_value_and_gradient(lambda s: function(s, data['teacher']), data['student'])
    torch.testing.assert_close(actual, (data[term], data[f'{term}_grad']), **EXACT)


@pytest.mark.parametrize('case', [0, 1, 2])
def test_pooled_cube_loss_matches_released_code(reference, case):
    data = reference(f'pcd_full.{case}')
    student = [data[f'student{i}'].requires_grad_() for i in range(6)]
    loss = PooledCubeLoss(*data['weights'].tolist())(
        student, [data[f'teacher{i}'] for i in range(6)]
    )
    torch.testing.assert_close(loss, data['loss'], **EXACT)
    expected = [data[f'grad{i}'] for i in range(6)]
    torch.testing.assert_close(list(torch.autograd.grad(loss, student)), expected, **EXACT)


@pytest.mark.parametrize('case', [0, 1])
def test_pixel_losses_match_released_code(reference, case):
    ce, ukd, kd = (reference(f'{group}.{case}') for group in ('unce', 'unkd', 'kd'))
    plain = ops.PixelTargets(
        kd['teacher'].shape[2:], kd['teacher'].shape[1], teacher=kd['teacher'], unbiased=False
    )
    for data, logits, function in [
        (ce, ce['logits'], lambda z: ops.unbiased_cross_entropy(z, ce['labels'], int(ce['n_old']))),
        (ukd, ukd['student'], lambda z: ops.unbiased_distillation(z, ukd['teacher'])),
        (kd, kd['student'], lambda z: ops.pixel_loss(z, plain)),
    ]:
        torch.testing.assert_close(
            compute_value_and_gradient(function, logits), (data['loss'], data['grad']), **EXACT
        )


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('seed', range(12))
def test_pooled_cube_matches_reference_on_random_shapes(seed, device):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    shape = [rng.integers(1, 4), rng.choice([1, 2, 7, 40]), *rng.choice([1, 3, 25, 33, 70, 101], 2)]
    layout = torch.channels_last if seed % 2 else torch.contiguous_format
    student, teacher = (torch.randn(*shape).double().to(device, memory_format=layout) for _ in 'st')
    torch.testing.assert_close(
        compute_value_and_gradient(lambda s: ops.pooled_cube(s, teacher, 0.7, 0.2), student),
        compute_value_and_gradient(
            lambda s: (
                0.7 * reference_rcil.pooled_cube_spatial(s, teacher)
                + 0.2 * reference_rcil.pooled_cube_channel(s, teacher)
            ),
            student,
        ),
        **EXACT,
    )


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('seed', range(16))
def test_pixel_loss_matches_reference_on_random_shapes(seed, device):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    batch, num_old, num_new = (
        rng.integers(1, 4),
        int(rng.choice([1, 3, 40])),
        int(rng.choice([0, 1, 9])),
    )
    logit_size, size = rng.integers(1, 12, 2), tuple(rng.integers(5, 230, 2).tolist())
    logits = torch.randn(batch, num_old + num_new, *logit_size).double().to(device) * 4
    teacher = torch.randn(batch, num_old, *logit_size).double().to(device) * 4
    labels = torch.randint(num_old + num_new + 1, (batch, *size), device=device)
    labels[labels == num_old + num_new] = ops.IGNORE
    unbiased, align_corners = bool(seed % 2), bool(seed % 3)
    step_labels = labels.masked_fill(labels < num_old, ops.ANY_OLD)
    targets = ops.PixelTargets(
        size, num_old, step_labels, 0.5, teacher, 10, unbiased, align_corners
    )

    def compute_reference_loss(z):
        z, q = (reference_rcil.upsample(x, size, align_corners) for x in (z, teacher))
        distill = reference_rcil.unbiased_distillation if unbiased else reference_rcil.distillation
        return 0.5 * reference_rcil.unbiased_cross_entropy(z, labels, num_old) + 10 * distill(z, q)

    actual = compute_value_and_gradient(lambda z: ops.pixel_loss(z, targets), logits)
    torch.testing.assert_close(
        actual, compute_value_and_gradient(compute_reference_loss, logits), **EXACT
    )


def test_distillation_skips_new_class_pixels_with_spare_new():
    logits, teacher = torch.randn(2, 5, 6, 6).double(), torch.randn(2, 3, 6, 6).double()
    labels = torch.tensor([4, ops.ANY_OLD]).view(2, 1, 1).expand(2, 6, 6)
    targets = ops.PixelTargets((6, 6), 3, labels, 0, teacher, spare_new=True)
    torch.testing.assert_close(
        compute_value_and_gradient(lambda z: ops.pixel_loss(z, targets), logits),
        compute_value_and_gradient(
            lambda z: reference_rcil.unbiased_distillation(z[1:], teacher[1:]) / 2, logits
        ),
    )


def test_pixel_loss_uses_plain_cross_entropy_for_labeled_old_class():
    logits, labels = torch.randn(2, 5, 6, 6), torch.randint(5, (2, 6, 6))
    actual = ops.pixel_loss(logits, ops.PixelTargets((6, 6), 3, labels))
    torch.testing.assert_close(actual, F.cross_entropy(logits, labels))


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize('label', [0, 4, ops.IGNORE])
def test_losses_are_finite_for_extreme_inputs(dtype, label, device):
    torch.manual_seed(0)
    student = (torch.randn(2, 5, 9, 7) * 3000).to(device, dtype)
    labels = torch.full((2, 20, 20), label, device=device)
    for teacher in (student.clone(), student.flip(0)):
        for function in (
            lambda s, t=teacher: ops.pooled_cube(s, t, 1, 1),
            lambda s, t=teacher: ops.unbiased_distillation(s, t[:, :4], (20, 20)),
            lambda s: ops.unbiased_cross_entropy(s, labels, 4),
        ):
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                value, gradient = compute_value_and_gradient(function, student)
            assert value.isfinite() and gradient.isfinite().all() and gradient.dtype == dtype


def test_pooled_cube_is_zero_for_equal_maps():
    x = torch.randn(2, 3, 8, 8)
    value, gradient = compute_value_and_gradient(lambda s: ops.pooled_cube(s, x, 1, 1), x)
    assert value == 0 and not gradient.any()


def test_losses_reject_mismatched_shapes():
    with pytest.raises(ValueError, match=r'\(1, 2, 4, 4\) and \(1, 3, 4, 4\)'):
        ops.pooled_cube_spatial(torch.ones(1, 2, 4, 4), torch.ones(1, 3, 4, 4))
    with pytest.raises(ValueError, match='teacher must have shape'):
        ops.unbiased_distillation(torch.ones(1, 3, 4, 4), torch.ones(2, 2, 4, 4))
