"""A run's results: which steps are evaluated, which results a checkpoint supplies, and the log."""

from collections.abc import Callable
from dataclasses import dataclass
from logging import Logger
from typing import Any

from mmengine.dist import is_main_process
from torch import nn

from ...checkpoint.initial_state import InitialState
from ...evaluation import Results
from ...inference.predictor import Predictor
from .evaluation_loop import StepEvaluator
from .work_dir import WorkDir


@dataclass(frozen=True)
class ResultsRecorder:
    """Evaluates a model and records the results. Only the main process has them all, and writes them.

    Attributes:
        model: The config's model, into which the caller loads each step's weights.
        last_step: The step that is evaluated in any case.
        call_hook: The runner's ``call_hook``.
    """

    model: nn.Module
    evaluator: StepEvaluator
    results: Results
    last_step: int
    directory: WorkDir
    logger: Logger
    call_hook: Callable[..., None]

    def restore_results(self, start: InitialState) -> None:
        """Keep a checkpoint's earlier results if they were measured with this run's protocol."""
        if start.checkpoint:
            earlier = start.checkpoint.results
            self.results.seconds = earlier.seconds
            same_classes = start.checkpoint.scenario.classes == self.evaluator.data.scenario.classes
            if same_classes and earlier.protocol == self.results.protocol:
                self.results.steps = earlier.steps

    def evaluate_initial_step(self, step: int) -> None:
        """Evaluate the step that the run starts after, unless its results were restored."""
        if not (
            self._should_evaluate(step)
            and self.evaluator.data.get_eval_samples(step, required=False)
        ):
            return
        if not any(entry['step'] == step for entry in self.results.steps):
            self.evaluate_step(step, {})
        elif is_main_process():
            # The checkpoint holds the metrics, but not the thumbnails.
            predictor = Predictor(self.model, tiled=False)
            samples = self.evaluator.save_thumbnails(predictor, step, self.directory.path)
            self.results.steps[-1]['samples'] = samples
        self.save()

    def evaluate_step(self, step: int, metadata: dict[str, Any]) -> dict[str, Any]:
        """Evaluate, record and log ``step`` with its ``metadata``; return {} if it is not due."""
        if 'training_seconds' in metadata:
            self.results.seconds[str(step)] = metadata['training_seconds']
        if not self._should_evaluate(step):
            return {}
        logger, results = self.logger, self.results
        entry = self.evaluator.run(self.model, step, self.directory.path, logger, self.call_hook)
        entry |= metadata
        if is_main_process():
            results.add(entry)
            tables = f'{results.format_class_table()}\n{results.format_step_table()}'
            logger.info(f'After step {step}:\n{tables}')
            for name, value in entry['other_metrics'].items():
                logger.info(f'{name}: {value:.4g}')
            if warning := results.get_forgetting_warning():
                logger.warning(warning)
        return entry

    def save(self) -> None:
        """Write ``results.json`` and its tables."""
        if is_main_process() and self.results.steps:
            self.results.save(self.directory.results)

    def _should_evaluate(self, step: int) -> bool:
        is_selected = self.evaluator.options.every_step or step == self.last_step
        return self.evaluator.data.has_eval_data and is_selected
