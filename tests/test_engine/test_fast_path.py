"""What makes an iteration fast must not change what it computes."""

import pytest
import torch
from helpers import (
    VARIANTS,
    assert_same_weights,
    load_weights,
    make_three_step_config,
    make_two_step_config,
    train_with_callback,
)
from mmengine.hooks import Hook
from mmseg.registry import HOOKS
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from benchmarks.iteration import IterationBenchmark
from mmcsseg import apis
from mmcsseg.engine.compilation import get_compile_options
from mmcsseg.engine.runner import continual_runner


@pytest.fixture(autouse=True)
def reset_compiler():
    torch._dynamo.reset()


def make_one_block_config(data_root):
    """A backbone of one stage, whose blocks share a single graph."""
    return make_three_step_config(data_root, {
        'model.backbone': {'num_stages': 1, 'strides': (1,), 'dilations': (1,), 'out_indices': (0,)},
        'model.decode_head': {'in_channels': 16, 'in_index': 0},
        'scenario.steps': 'joint',
        'train_cfg.max_iters': 2,
    }, 'finetune')  # fmt: skip


def test_iteration_matches_reference():
    benchmark = IterationBenchmark(
        depth=18, num_old=4, num_new=2, batch=4, size=(65, 48), half=False, drop_path=False
    )
    for _ in range(3):
        torch.testing.assert_close(benchmark.ours(), benchmark.baseline(), rtol=2e-4, atol=0)


def test_compiled_blocks_are_reused_and_keep_weights(shapes_root, tmp_path):
    graphs, graph_counts = [], {}

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.register_backend(count_graphs, name='counting')
    config = make_three_step_config(
        shapes_root, {'scenario.steps': '2-1', 'method.rc_blocks.first_step': 0}
    )
    apis.train(config, tmp_path / 'eager')
    config.compile = {'backend': 'counting'}
    train_with_callback(
        lambda runner, _: graph_counts.update({runner.learner.step: len(graphs)}),
        config,
        tmp_path / 'compiled',
    )
    assert 0 < graph_counts[0] < graph_counts[1] == graph_counts[3]
    torch.testing.assert_close(
        *(load_weights(tmp_path / name / 'step_3.pth') for name in ('eager', 'compiled'))
    )


def test_inductor_matches_eager_weights(shapes_root, tmp_path):
    config = make_one_block_config(shapes_root)
    apis.train(config, tmp_path / 'eager')
    graph_count = counters['aot_autograd']['total']
    apis.train(config, tmp_path / 'compiled', options={'compile': True})
    assert counters['aot_autograd']['total'] > graph_count
    actual, expected = (
        load_weights(tmp_path / name / 'step_0.pth') for name in ('compiled', 'eager')
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_auto_compilation_falls_back_to_eager(shapes_root, tmp_path, monkeypatch):
    graphs = []

    def raise_error(graph, inputs):
        graphs.append(graph)
        raise RuntimeError('no C compiler')

    config = make_one_block_config(shapes_root)
    apis.train(config, tmp_path / 'eager')
    monkeypatch.setattr(
        continual_runner, 'get_compile_options', lambda *_: {'backend': raise_error}
    )
    with pytest.raises(RuntimeError, match='no C compiler'):
        apis.train(config, tmp_path / 'requested', options={'compile': True})
    graphs.clear()
    apis.train(config, tmp_path / 'auto')
    assert graphs
    assert_same_weights(tmp_path / 'auto/step_0.pth', tmp_path / 'eager/step_0.pth')


def test_auto_compilation_skips_short_runs_and_cpu():
    assert get_compile_options('auto', 100, on_gpu=True) is None
    assert get_compile_options('auto', 10**6, on_gpu=False) is None
    assert get_compile_options(True, 1, on_gpu=False) == {}


class HostSyncRecorder(TorchFunctionMode):
    """Records the calls that would make the host wait for a GPU, also when they run on a CPU."""

    READS = frozenset({
        'item', 'tolist', 'cpu', 'numpy', '__bool__', '__int__', '__float__', '__index__', 'equal',
        'allclose', 'nonzero', 'masked_select', 'unique', 'bincount', 'isin', 'tensor', 'new_tensor',
    })  # fmt: skip

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, '__name__', '')
        indices = args[1] if name in ('__getitem__', '__setitem__') else ()
        has_dynamic_index = any(
            isinstance(index, list) or getattr(index, 'dtype', None) == torch.bool
            for index in (indices if isinstance(indices, tuple) else [indices])
        )
        if name in self.READS or has_dynamic_index:
            self.calls.append(name)
        return function(*args, **kwargs or {})


@HOOKS.register_module()
class HostSyncHook(Hook):
    """Watches the second iteration of each step. The first may fill caches."""

    priority = 'LOWEST'
    recorder = None

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if batch_idx == 1:
            self.recorder.__enter__()
            self.set_cuda_mode('error')

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if batch_idx == 1:
            self.recorder.__exit__(None, None, None)
            self.set_cuda_mode('default')

    @staticmethod
    def set_cuda_mode(mode):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode(mode)


def test_host_sync_recorder_detects_each_transfer():
    x = torch.arange(3)
    with HostSyncRecorder() as recorder:
        x.tolist(), x.cpu(), x[x > 0], x[..., [0, 1]], bool(x[0]), x.new_tensor([1]), x + 1
    assert len(recorder.calls) == 6


@pytest.mark.parametrize('method', [name for name in VARIANTS if name != 'closed_form'])
def test_iteration_never_synchronizes_with_the_host(shapes_root, tmp_path, monkeypatch, method):
    monkeypatch.setattr(HostSyncHook, 'recorder', HostSyncRecorder())
    config = make_two_step_config(shapes_root, {
        'scenario.steps': [[1, 2, 3], [3, 4]], 'custom_hooks': [{'type': 'HostSyncHook'}],
        'train_cfg.max_iters': 2, 'later_steps.max_iters': 2, 'randomness.deterministic': False,
    }, method)  # fmt: skip
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    try:
        apis.train(config, tmp_path)
    finally:
        HostSyncHook.set_cuda_mode('default')
    assert not HostSyncHook.recorder.calls
