"""Whole commands, from JPEG files."""

import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mmseg
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import init_default_scope
from mmseg.registry import DATASETS, HOOKS

from mmcsseg import apis
from mmcsseg.compat import strip_scopes
from mmcsseg.datasets import ScenarioData
from mmcsseg.datasets.dataset_wrappers import StepTrainDataset
from mmcsseg.datasets.samplers import PadCollator

from .iteration import ReferenceStep
from .measure import ON_GPU, Timing, format_row, measure_call

TOOLS = Path(__file__).parent.parent / 'tools'
MMSEG_TOOLS = Path(mmseg.__file__).parent / '.mim/tools'


def build_published_config(voc: Path, options: dict[str, Any]) -> Config:
    """Published RCIL on VOC-mini's files: ResNet-101 at 512x512 on a GPU, else ResNet-18 at 256."""
    config = apis.load_config('mmcsseg::voc_mini/rcil_r18_15-1.py', {'data_root': voc})
    paper = apis.load_config('mmcsseg::voc/rcil_r101_15-1.py')
    for key in ('method', 'later_steps', 'optim_wrapper', *(['model'] if ON_GPU else [])):
        config[key] = paper[key]
    if ON_GPU:
        config.train_dataloader.update(batch_size=24, num_workers=12)
        config.train_dataloader.dataset.pipeline[2].size = 512
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    short = {'scenario.steps': '15-5', 'train_cfg.max_iters': 2, 'log_level': 'WARNING'}
    return apis.load_config(config, {**short, **options})


def time_script(*arguments: object) -> Timing:
    """Time a Python script in a process of its own."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return Timing(time.perf_counter() - start_time)


@HOOKS.register_module()
class RepeatBatchHook(Hook):
    """After the last step's last iteration, times that iteration again with its batch on the device."""

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        if runner.learner.step == 1 and batch_idx + 1 == runner.max_iters:
            batch = runner.learner.data_preprocessor.cast_data(data_batch)
            timing = measure_call(
                lambda: runner.model.train_step(batch, runner.optim_wrapper), min_seconds=8
            )
            (runner.directory.path / 'on_device.json').write_text(json.dumps(timing.seconds))


def benchmark_training_from_files(voc: Path) -> Iterator[str]:
    """``tools/train.py`` against the same iteration without loading. A ratio of 1 is the limit."""
    interval = 50 if ON_GPU else 8
    config = build_published_config(voc, {
        'model.backbone.init_cfg': None,
        'later_steps.max_iters': 5 * interval,
        'default_hooks.logger.interval': interval,
        'custom_imports.imports': ['mmcsseg', __name__],
        'custom_hooks': [{'type': 'RepeatBatchHook'}],
    })  # fmt: skip
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        config.dump(directory / 'mine.py')
        time_script('-m', 'tools.train', directory / 'mine.py', '--work-dir', directory)
        lines = map(
            json.loads, next(directory.glob('*/vis_data/scalars.json')).read_text().splitlines()
        )
        # The first line holds the start-up, and the last one the hook.
        durations = [line['time'] for line in lines if line['continual_step'] == 1][1:-1]
        on_device = Timing(json.loads((directory / 'on_device.json').read_text()))
    yield format_row(
        'Iteration from JPEG files (baseline: data on the device)',
        on_device,
        Timing(statistics.median(durations)),
    )


def benchmark_data_loading(voc: Path) -> Iterator[str]:
    """One worker's time for a batch. The two pipelines augment differently."""
    init_default_scope('mmseg')
    config = strip_scopes(
        build_published_config(voc, {'train_dataloader.dataset.pipeline.2.size': 512})
    )
    data = ScenarioData(config)
    dataset = StepTrainDataset(data.get_train_samples(0), data.scenario, 0)
    pipeline = apis.load_config('mmseg::_base_/datasets/pascal_voc12.py').train_pipeline
    baseline = DATASETS.build({**config['train_dataloader']['dataset'], 'pipeline': pipeline})
    yield format_row(
        "Loading 24 crops of 512x512 (baseline: mmseg's VOC pipeline)",
        measure_call(lambda: [baseline[index] for index in range(24)]),
        measure_call(lambda: PadCollator()([dataset[index, index] for index in range(24)])),
    )


def benchmark_evaluation(voc: Path) -> Iterator[str]:
    """``tools/test.py`` against mmseg's own, with no part of mmcsseg, on one checkpoint."""
    config = apis.load_config('mmcsseg::voc_mini/joint_r18.py', {'data_root': voc})
    config.test_dataloader.dataset.pipeline[1].scale = (2048, 512)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        config.dump(directory / 'ours.py')
        short = {
            'train_cfg.max_iters': 20,
            'val_dataloader.dataset.indices': 2,
            'log_level': 'WARNING',
        }
        apis.train(config, directory, options=short)
        for key in ('custom_imports', 'custom_hooks', 'runner_type'):
            config.pop(key)
        config.dump(directory / 'baseline.py')
        baseline, optimized = (
            time_script(
                tools / 'test.py',
                directory / f'{side}.py',
                directory / 'step_0.pth',
                '--work-dir',
                directory / side,
            )
            for tools, side in ((MMSEG_TOOLS, 'baseline'), (TOOLS, 'ours'))
        )
        expected = json.loads(next(directory.glob('baseline/*/*.json')).read_text())['mIoU']
        actual = json.loads((directory / 'ours/test_step_0.json').read_text())['steps'][0]['all']
    yield format_row(
        '`tools/test.py`, ResNet-18, 210 images at 512 (baseline: mmseg)',
        baseline,
        optimized,
        abs(actual / expected - 1),
    )


@HOOKS.register_module()
class ReferenceTrainingHook(Hook):
    """Trains the reference implementation during step 1, with the same batches and learning rates."""

    def __init__(self) -> None:
        self.losses: list[tuple[float, float]] = []
        self.teacher = self.reference = None

    def after_step(self, runner: Any) -> None:
        self.teacher = copy.deepcopy(runner.learner.model)
        runner.directory.path.joinpath('losses.json').write_text(json.dumps(self.losses))

    def before_train(self, runner: Any) -> None:
        if runner.learner.step == 1:
            self.reference = ReferenceStep(runner.learner.model, self.teacher, half=False)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        if runner.learner.step == 1:
            self.reference.optimizer.param_groups[0]['lr'] = runner.optim_wrapper.get_lr()['lr'][0]
            data = runner.learner.data_preprocessor(data_batch)
            loss = self.reference(data['images'].contiguous(), data['labels'].long())
            self.losses.append((loss.item(), outputs['loss'].item()))


def compare_loss_curves(voc: Path) -> Iterator[str]:
    """The fast path's loss against the float32 reference's, as means of ten iterations."""
    config = build_published_config(voc, {
        'train_cfg.max_iters': 60,
        'later_steps.max_iters': 50,
        'train_dataloader.batch_size': 24 if ON_GPU else 4,
        'method.rc_blocks.drop_path': False,
        'custom_hooks': [{'type': 'ReferenceTrainingHook'}],
    })  # fmt: skip
    with tempfile.TemporaryDirectory() as directory:
        apis.train(config, directory)
        losses = torch.tensor(json.loads(Path(directory, 'losses.json').read_text()))
    for index, (reference, fast) in enumerate(losses.view(-1, 10, 2).mean(1).tolist()):
        name = f'Loss, iterations {10 * index + 1} to {10 * index + 10} of step 1'
        yield f'| {name} | {reference:.3f} | {fast:.3f} | - | - | {abs(fast / reference - 1):.0e} |'
