"""The runner that defines the order of operations in a continual run."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier
from mmengine.registry import RUNNERS
from torch import nn

from ...checkpoint.format import Checkpoint
from ...checkpoint.initial_state import InitialState, create_initial_state, load_initial_state
from ...checkpoint.origin import check_same_origin, describe_origin, get_origin
from ...compat import allow_batch_of_one, wrap_in_ddp
from ...continual import GradientStage, Learner, Scenario, StepContext
from ...datasets import ScenarioData
from ...datasets.dataset_wrappers import StepTrainDataset, build_dataset_meta
from ...datasets.io.intensity import describe_intensity_range
from ...datasets.samplers import PadCollator, SeededBatchSampler, derive_seed
from ...evaluation import Results
from ...evaluation.results import list_result_files
from ...evaluation.writers import guard_evaluator
from ...utils.config_writing import format_config
from ...utils.errors import InputError
from ...utils.outputs import check_outputs, is_replaceable, remove_output, write_output
from ...utils.provenance import CHECKPOINT, RUN_CONFIG
from ...visualization.thumbnails import list_thumbnails
from ..compilation import compile_blocks, get_compile_options
from ..hooks.incremental_step_hook import IncrementalStepHook
from ..optimizers import build_optimizer, get_half_dtype
from ..progress_logging import ProgressLogger
from ..signal_handling import SignalHandler
from .base_runner import BaseContinualRunner, get_versions
from .checkpoint_writer import CheckpointWriter
from .evaluation_loop import StepEvaluator
from .label_check import check_dominant_class
from .results_recorder import ResultsRecorder
from .statistics_loop import StepReader, group_stages
from .step_plan import StepPlan, plan_step
from .train_loop import StepTrainLoop, check_sampler
from .work_dir import WorkDir, check_same_run


@dataclass(frozen=True)
class _Components:
    """The collaborators of one call of :meth:`ContinualRunner.train`."""

    learner: Learner
    data: ScenarioData
    reader: StepReader
    signals: SignalHandler
    progress: ProgressLogger
    recorder: ResultsRecorder
    writer: CheckpointWriter


@RUNNERS.register_module()
class ContinualRunner(BaseContinualRunner):
    """Runs every step of a scenario: hook, then DDP and optimizer, then train, evaluate and save.

    Attributes:
        base_model: The config's model. After a step it holds that step's weights, ready for use.
        learner, context: What is trained, and its current step; None until training begins.
        results: The metrics so far.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not any(isinstance(hook, IncrementalStepHook) for hook in self.hooks):
            self.register_hook(IncrementalStepHook())
        self.model: nn.Module
        self.base_model = self.model
        self.directory = WorkDir(self.work_dir)
        self.learner: Learner | None = None
        self.context: StepContext | None = None
        self.results: Results | None = None

    @property
    def global_batch(self) -> int:
        """The images in one iteration, over all processes."""
        return (self.config.get('train_dataloader') or {}).get('batch_size', 1) * self.world_size

    def train(self, checkpoint: Checkpoint | None = None) -> nn.Module:
        """Train the remaining steps, and return the config's model with the final weights.

        Args:
            checkpoint: What ``load_from`` names, if the caller has loaded it already.
        """
        signals = SignalHandler(f'Stopped. To continue from {self.work_dir}, add --resume.')
        with (
            self.directory.acquire_lock() if self.rank == 0 else nullcontext(),
            signals.install_handlers(),
        ):
            resume_path = self.directory.find_resume_path(self.should_resume)
            self.directory.check_training_outputs(self.config_files, self.should_resume)
            evaluator = self._build_step_evaluator('val')
            data, scenario = evaluator.data, evaluator.data.scenario
            if checkpoint is None:
                start = self._find_initial_state(resume_path, scenario)
            else:
                start = create_initial_state(checkpoint, self.load_path, self.base_model, scenario)
            start.configure_reading(data)
            steps = self._select_steps(start, scenario)
            evaluator.check_outputs(steps.stop - 1)
            learner = self._build_learner(scenario)
            plans = [
                plan_step(s, data, self.config, self.global_batch, self.seed, self.logger)
                for s in steps
            ]
            self._initialize_learner(learner, start, steps.start)
            recorder = self._create_recorder(evaluator, len(scenario.steps) - 1)
            recorder.restore_results(start)
            step_lengths = {plan.context.index: plan.context.num_iterations for plan in plans}
            reader = StepReader(learner, self.config['train_dataloader'], self.seed, self.logger)
            progress = ProgressLogger(step_lengths, self.log_interval, self.logger, self.visualizer)
            writer = CheckpointWriter(
                learner,
                data,
                self.directory,
                self.save_interval,
                self.config,
                recorder.results,
                start.origin,
            )
            components = _Components(learner, data, reader, signals, progress, recorder, writer)
            self._run_steps(components, plans, start)
        self.visualizer.close()
        return self.base_model

    def test(self, checkpoint: Checkpoint | None = None) -> dict[str, Any]:
        """Evaluate ``load_from`` on the test data, as the step that it has trained."""
        if not self.load_path:
            raise InputError('There is no checkpoint to test: set load_from.')
        evaluator = self._build_step_evaluator('test')
        scenario = evaluator.data.scenario
        if checkpoint is None:
            start = load_initial_state(self.load_path, self.base_model, scenario, None)
        else:
            start = create_initial_state(checkpoint, self.load_path, self.base_model, scenario)
        start.configure_reading(evaluator.data)
        results_path = self.directory.path / f'test_step_{start.step}.json'
        outputs = list_result_files(results_path) | list_thumbnails(self.directory.path)
        check_outputs(outputs, self.config_files, '--work-dir')
        evaluator.check_outputs(start.step)
        self.base_model.load_state_dict(start.weights or {})
        trained = start.checkpoint.results if start.checkpoint else None
        recorder = self._create_recorder(evaluator, start.step, trained)
        self.call_hook('before_run')
        metrics = recorder.evaluate_step(start.step, {})
        if self.rank == 0:
            recorder.results.save(results_path)
        self.call_hook('after_run')
        return metrics

    def val(self) -> dict[str, Any]:
        raise InputError('A continual run is evaluated after each step of train(), or by test().')

    def _run_steps(
        self, components: _Components, plans: list[StepPlan], start: InitialState
    ) -> None:
        self.call_hook('before_run')
        if self.rank == 0 and is_replaceable(self.directory.config, RUN_CONFIG, self.config_files):
            write_output(self.directory.config, RUN_CONFIG, format_config(self.config, 'train'))
        if start.step >= 0 and not start.is_inside_step:
            self.base_model.load_state_dict(start.weights or {})
            components.recorder.evaluate_initial_step(start.step)
            for step in range(start.step + 1) if plans else ():
                self._catch_up(components, step)
        for plan in plans:
            is_resumed = plan.context.index == start.step
            self._run_step(components, plan, start.checkpoint if is_resumed else None)
        self.call_hook('after_run')

    def _catch_up(self, components: _Components, step: int) -> None:
        """Run the parts' passes over a step that another method has trained."""
        learner = components.learner
        passes = [stage for part in learner.method for stage in part.catch_up(learner, step)]
        for stages in group_stages(passes):
            samples = components.data.get_train_samples(step)
            dataset = StepTrainDataset(samples, learner.scenario, step)
            components.reader.run_pass(stages, dataset, step)

    def _run_step(
        self, components: _Components, plan: StepPlan, resumed: Checkpoint | None
    ) -> None:
        learner, step = components.learner, plan.context.index
        if resumed is not None:
            learner.load_part_states(resumed.parts, only_remembered=True)
        elif not components.data.trusts_masks:
            check_dominant_class(self.base_model, plan.dataset, learner.scenario, step)
        torch.manual_seed(derive_seed(self.seed, step))
        self.context = plan.context
        self.call_hook('before_step')
        loop = StepTrainLoop(
            self, learner, components.signals, components.progress, components.writer
        )
        self.set_train_loop(loop)
        if resumed is not None:
            loop.resume(resumed)
        for stages in group_stages(learner.stages()[loop.stage_index :]):
            if isinstance(stages[0], GradientStage):
                with components.signals.defer_signals():
                    self._run_gradient_stage(components, plan, loop)
            else:
                components.reader.run_pass(stages, plan.dataset, step)
                loop.complete_stages(len(stages))
        learner.end_step()
        self.call_hook('after_step')

        self.base_model.load_state_dict(components.writer.export_weights())
        metadata = {'training_images': len(plan.dataset), 'training_seconds': loop.seconds}
        for part in learner.method:
            metadata |= part.facts(learner)
        components.recorder.evaluate_step(step, metadata)
        components.writer.save()
        components.recorder.save()
        if self.rank == 0:
            remove_output(self.directory.latest, CHECKPOINT)
        barrier()

    def _run_gradient_stage(
        self, components: _Components, plan: StepPlan, loop: StepTrainLoop
    ) -> None:
        learner, step = components.learner, plan.context.index
        learner.prepare_training()
        seed, batch_size = derive_seed(self.seed, step), self.global_batch // self.world_size
        batches = SeededBatchSampler(
            len(plan.dataset), batch_size, loop.max_iters, seed, loop.iter, self.rank, self.world_size
        )  # fmt: skip
        preprocessor = learner.model.data_preprocessor
        collator = PadCollator(preprocessor.size, preprocessor.size_divisor)
        dataloader = components.reader.build_loader(plan.dataset, batches, collator)

        if self.distributed:
            self.model = wrap_in_ddp(learner, self.config.get('find_unused_parameters', False))
        self.optim_wrapper = build_optimizer(learner, self.config['optim_wrapper'], plan.schedule)
        self.param_schedulers = []  # scale_lr rejects the previous step's.
        self.scale_lr(self.optim_wrapper, self.auto_scale_lr)
        self.param_schedulers = plan.schedule.build_schedulers(
            self.optim_wrapper, plan.context.epoch_length, loop.iter
        )
        if loop.optimizer_state is not None:
            self.optim_wrapper.load_state_dict(loop.optimizer_state)
        self.optim_wrapper.initialize_count_status(self.model, loop.iter, loop.max_iters)

        # Step 0 has graphs of its own; all later steps share theirs.
        num_iterations = loop.max_iters * (len(learner.scenario.steps) - 1 if step else 1)
        compile_option = self.config.get('compile', 'auto')
        options = get_compile_options(compile_option, num_iterations, self.device.type == 'cuda')
        with (
            compile_blocks(learner, options, fallback=compile_option == 'auto'),
            allow_batch_of_one(learner.model) if batch_size == 1 else nullcontext(),
        ):
            loop.run(self.model, self.optim_wrapper, dataloader, seed)
        self.model = learner

    def _build_step_evaluator(self, split: str) -> StepEvaluator:
        data, key = ScenarioData(self.config, eval_split=split), f'{split}_evaluator'
        config = {**self.config, key: guard_evaluator(self.config.get(key))}
        return StepEvaluator(config, data, split)

    def _find_initial_state(self, resume_path: Path | None, scenario: Scenario) -> InitialState:
        origin, path = describe_origin(self.config), resume_path or self.load_path
        start_step = None if resume_path else self.config.get('start_step')
        if path is None:
            if start_step:
                raise InputError(
                    f'start_step is {start_step}, so load_from must name the step before.'
                )
            return InitialState(origin=origin)
        start = load_initial_state(path, self.base_model, scenario, start_step)
        if start.checkpoint and (resume_path or start.is_inside_step):
            if not self.should_resume:
                raise InputError(
                    f'{path} stops inside step {start.step}: pass --resume to continue it.'
                )
            check_same_run(start.checkpoint, self.config, self.global_batch, Path(path))
            self.set_seed(start.checkpoint.results.seed)
            if resume_path:
                # mmengine's convention is to resume with load_from set to the run's own checkpoint.
                if not (self.load_path and self.directory.holds_checkpoint(self.load_path)):
                    check_same_origin(get_origin(start.checkpoint), origin, self.directory.path)
                origin = get_origin(start.checkpoint)
        return replace(start, origin=origin)

    def _select_steps(self, start: InitialState, scenario: Scenario) -> range:
        last, requested = len(scenario.steps) - 1, self.config.get('last_step')
        if requested is not None and requested not in range(last + 1):
            raise InputError(f'last_step is {requested!r}, but the steps are 0 to {last}.')
        first = start.step if start.is_inside_step else start.step + 1
        steps = range(first, (last if requested is None else requested) + 1)
        if not steps and not self.should_resume:
            raise InputError(
                f'{self.load_path} has every step of the scenario already: to use it only as '
                'initial weights, set start_step=0.'
            )
        return steps

    def _build_learner(self, scenario: Scenario) -> Learner:
        if not self.config.get('method'):
            raise InputError(
                "The config needs a method: inherit one, such as 'mmcsseg::_base_/methods/mib.py'."
            )
        check_sampler(self.config['train_dataloader'])
        dtype = get_half_dtype(self.config['optim_wrapper'], self.device)
        learner = Learner(copy.deepcopy(self.base_model), scenario, self.config['method'], dtype)
        self.model = self.learner = learner.to(self.device)
        return learner

    def _initialize_learner(self, learner: Learner, start: InitialState, first_step: int) -> None:
        torch.manual_seed(self.seed)
        if start.weights is None:
            learner.model.init_weights()
        learner.initialize_model(first_step - 1, start.weights)
        if start.checkpoint and not start.is_inside_step:
            learner.load_part_states(start.checkpoint.parts)

    def _create_recorder(
        self, evaluator: StepEvaluator, last_step: int, trained: Results | None = None
    ) -> ResultsRecorder:
        """``trained`` holds the seed and the batch size to report in place of this runner's."""
        data = evaluator.data
        self.results = Results(
            name=self.directory.path.name,
            scenario=data.scenario.to_dict(),
            protocol=evaluator.get_protocol(last_step) if data.has_eval_data else {},
            seed=(trained or self).seed,
            global_batch=(trained or self).global_batch,
            versions=get_versions(),
            colours={name: list(metadata.color) for name, metadata in data.class_metadata.items()},
        )
        for intensity_range in data.applied_intensity_ranges:
            self.logger.info(describe_intensity_range(intensity_range))
        self.visualizer.dataset_meta = build_dataset_meta(data.class_metadata)
        return ResultsRecorder(
            self.base_model,
            evaluator,
            self.results,
            last_step,
            self.directory,
            self.logger,
            self.call_hook,
        )
