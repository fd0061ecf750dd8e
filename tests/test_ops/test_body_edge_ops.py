"""The neck's operations, against the released code's values and the reference implementation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, compute_value_and_gradient
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import reference_body_edge
from benchmarks.parts import compute_neck_loss
from mmcsseg import ops
from mmcsseg.models import BodyEdgeLoss, HardPixelLoss, PixelCrossEntropy
from mmcsseg.ops import chunked_upsampling

EXACT = {'rtol': 1e-9, 'atol': 1e-9}


@pytest.fixture(scope='module')
def labels():
    return torch.tensor(np.load(ROOT / 'tests/data/decouple.npz')['label']).long()


def make_labels(values, size, batch=2):
    indices = F.interpolate(torch.randn(batch, len(values), 5, 5), size, mode='bilinear').argmax(1)
    return torch.tensor(values)[indices]


def test_flow_warp_matches_reference(reference):
    data = reference('warp')
    x, flow = data['x'].requires_grad_(), data['flow'].requires_grad_()
    out = ops.flow_warp(x, flow)
    actual = (out, *torch.autograd.grad(out, (x, flow), data['grad_out']))
    assert_close(actual, tuple(data[f'ac1.{k}'] for k in ('out', 'grad_x', 'grad_flow')), **EXACT)


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
@pytest.mark.parametrize('size', [(1, 1), (3, 700)])
def test_flow_warp_with_zero_flow_is_identity_in_half_precision(dtype, size):
    x = torch.randn(1, 2, *size).to(dtype)
    assert_close(ops.flow_warp(x, torch.zeros_like(x)), x, rtol=0, atol=1e-3)


def test_edge_targets_match_reference(reference, labels):
    assert torch.equal(ops.edge_targets(labels, 5), reference('target')['edge'].float())


@pytest.mark.parametrize(
    'case', ['body', 'edge_bce', 'final_thresh', 'final_topk', 'edge_ohem_thresh', 'edge_ohem_topk']
)
def test_losses_match_released_code(reference, labels, case):
    data, expected = reference('loss'), reference(f'loss.{case}')
    share = expected.get('min_kept', torch.zeros(())).item() / labels.numel()

    def compute_gated_loss(logits):
        cross_entropy = PixelCrossEntropy(logits, labels, 0, align_corners=True)
        BodyEdgeLoss(min_share=share)(cross_entropy, data['body_logit'], data['edge_logit'])
        return ops.pixel_loss(logits, cross_entropy.take_targets())

    name, loss = {
        'body': ('body', lambda b: ops.relaxed_body_loss(b, labels)),
        'edge_bce': ('edge', lambda e: ops.balanced_edge_loss(e, labels, 5)),
        'final': ('seg', lambda s: HardPixelLoss(min_share=share)(s, labels)),
        'edge_ohem': ('seg', compute_gated_loss),
    }[case.removesuffix('_thresh').removesuffix('_topk')]
    actual = compute_value_and_gradient(loss, data[f'{name}_logit'])
    assert_close(actual, (expected['value'], expected['grad']), **EXACT)


@pytest.mark.parametrize('seed', range(8))
def test_losses_match_reference_on_random_shapes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    classes, size = [2, 19, 31, 150][seed % 4], rng.integers(15, 50, 2).tolist()
    monkeypatch.setitem(
        chunked_upsampling._MAX_CHUNK_ELEMENTS, 'cpu', int(rng.integers(1, 12)) * classes * size[1]
    )
    labels = make_labels([0, classes - 1, *rng.integers(classes, size=4).tolist(), 255], size)
    logits = [
        (3 * torch.randn(2, n, *rng.integers(3, 60, 2))).double().requires_grad_()
        for n in (classes, classes, 1)
    ]
    actual = compute_neck_loss(*logits, labels)
    expected = reference_body_edge.total_loss(*logits, labels)
    assert_close(actual, expected, **EXACT)
    assert_close(
        torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits), **EXACT
    )


def test_losses_merge_old_classes_at_unannotated_pixels():
    torch.manual_seed(0)
    labels, logits = (
        make_labels([ops.ANY_OLD, 3, 4, 255], (24, 30)),
        torch.randn(2, 5, 24, 30).double(),
    )
    merged_labels = labels.where(labels == 255, labels - 2).masked_fill(labels == ops.ANY_OLD, 0)

    def merge_old_classes(z):
        return torch.cat([z[:, :3].logsumexp(1, keepdim=True), z[:, 3:]], 1)

    assert_close(
        compute_value_and_gradient(lambda z: ops.relaxed_body_loss(z, labels, 3), logits),
        compute_value_and_gradient(
            lambda z: ops.relaxed_body_loss(merge_old_classes(z), merged_labels), logits
        ),
    )
    assert_close(
        ops.compute_pixel_cross_entropies(logits, labels, 3),
        ops.compute_pixel_cross_entropies(merge_old_classes(logits), merged_labels),
    )
    # Old classes may meet anywhere in such a region, so the edge head learns nothing there.
    _, gradient = compute_value_and_gradient(
        lambda e: ops.balanced_edge_loss(e, labels, 5), logits[:, :1]
    )
    unknown = (labels == ops.ANY_OLD) & (ops.edge_targets(labels, 5)[:, 0] == 0)
    assert unknown.any() and torch.equal(gradient[:, 0] == 0, unknown)


def test_relaxed_body_loss_counts_labeled_old_class_once():
    labels, logits = torch.tensor([[[1, ops.ANY_OLD]]]), torch.randn(1, 3, 1, 2).double()
    loss, _ = compute_value_and_gradient(lambda z: ops.relaxed_body_loss(z, labels, 3), logits)
    assert abs(loss) < 1e-12


def test_edge_loss_masks_ignored_pixels_and_image_border():
    labels = torch.zeros(1, 20, 30, dtype=torch.long)
    labels[:, 10:], labels[..., 20:] = 1, 255
    _, gradient = compute_value_and_gradient(
        lambda e: ops.balanced_edge_loss(e, labels, 2, mask_ignored=True), torch.zeros(1, 1, 20, 30)
    )
    expected = torch.zeros(20, 30)
    expected[2:18, 2:18], expected[7:13, 2:18] = 1, -1
    assert torch.equal(gradient[0, 0].sign(), expected)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize('values', [[255], [ops.ANY_OLD], [0, 149, 255, ops.ANY_OLD]])
@pytest.mark.parametrize(('num_old', 'edge'), [(0, -50), (100, 50)])
def test_losses_are_finite_for_extreme_inputs(dtype, values, num_old, edge):
    torch.manual_seed(0)
    logits = [(300 * torch.randn(2, 150, 4, 4)).to(dtype).requires_grad_() for _ in range(2)]
    logits.append(torch.full((2, 1, 4, 4), edge, dtype=dtype, requires_grad=True))
    total = compute_neck_loss(*logits, make_labels(values, (16, 16)), num_old)
    assert all(x.isfinite().all() for x in (total, *torch.autograd.grad(total, logits)))
    assert total == 0 or values != [255]


def test_losses_use_no_data_dependent_operations():
    class TagRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tags.update(function.tags)
            return function(*args, **kwargs or {})

    tags, labels = set(), make_labels([0, 18, 255, ops.ANY_OLD], (32, 32))
    logits = [torch.randn(2, n, 8, 8, requires_grad=True) for n in (19, 19, 1)]
    with TagRecorder():
        compute_neck_loss(*logits, labels, 4, mask_ignored=True).backward()
    assert tags and not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@pytest.mark.cuda
def test_cuda_losses_match_cpu_without_synchronization():
    labels, logits = (
        make_labels([0, 1, 2, 255], (64, 64)),
        [torch.randn(2, n, 16, 16) for n in (3, 3, 1)],
    )
    cuda_inputs = [x.cuda() for x in (*logits, labels)]
    compute_neck_loss(*cuda_inputs)
    torch.cuda.set_sync_debug_mode('error')
    try:
        actual = compute_neck_loss(*cuda_inputs)
    finally:
        torch.cuda.set_sync_debug_mode('default')
    expected = compute_neck_loss(*logits, labels)
    assert_close(actual, expected, check_device=False, rtol=1e-3, atol=1e-4)
