"""The hook that performs the step transition."""

from typing import Protocol

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from ...checkpoint.format import Checkpoint
from ...compat import is_testing, strip_scopes
from ...continual import Learner, StepContext
from ...datasets import ScenarioData
from ...utils.errors import InputError
from ..runner.evaluation_loop import StepEvaluator


class StepRunner(Protocol):
    """What ``before_step`` and ``after_step`` hooks can read from a :class:`ContinualRunner`."""

    learner: Learner
    context: StepContext


@HOOKS.register_module()
class IncrementalStepHook(Hook):
    """Before each step: take the teacher, grow the classifier and consolidate the RC blocks.

    All of it happens on the model's device. The hook also makes mmseg's own ``tools/test.py``,
    which always uses a plain ``Runner``, evaluate a checkpoint on its learned classes.
    """

    priority = 'VERY_HIGH'

    def before_step(self, runner: StepRunner) -> None:
        """Called by :class:`ContinualRunner`, before it builds the step's DDP wrapper and optimizer."""
        runner.learner.begin_step(runner.context)

    def before_train(self, runner: Runner) -> None:
        if not hasattr(runner, 'learner'):
            raise InputError(
                "IncrementalStepHook needs runner_type = 'ContinualRunner': a plain Runner builds "
                'its optimizer once, and would never train the parameters that a step adds.'
            )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        path = runner.cfg.get('load_from')
        parsed = Checkpoint.from_content(checkpoint, path)
        if parsed is None or not is_testing(runner):
            return
        config = strip_scopes(runner.cfg)
        data = ScenarioData(config, eval_split='test')
        data.use_checkpoint_meta(parsed.dataset_meta)
        checkpoint['state_dict'] = parsed.get_reordered_weights(data.scenario, path)
        evaluator, loop = StepEvaluator(config, data, 'test'), runner.test_loop
        loop.dataloader = evaluator.build_loader(parsed.step)
        loop.evaluator = evaluator.build_evaluator(parsed.step, loop.dataloader.dataset.metainfo)
