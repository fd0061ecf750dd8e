"""The single training path: an mmseg segmentor, its teacher, and the parts of a method."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from mmengine.dist import broadcast
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..compat import autocast
from ..models import PixelCrossEntropy
from ..models.utils.classifiers import (
    check_can_grow,
    get_growables,
    get_heads,
    get_trained_classifiers,
    reorder_classes,
    reset_class_dependent_weights,
    resize_classifiers,
)
from ..models.utils.conv_bn_fusion import copy_and_fold
from ..models.utils.feature_extractor import FeatureExtractor
from ..models.utils.memory_format import apply_memory_format
from ..ops import pixel_loss
from ..utils.errors import InputError
from .context import BaseLearner, StepContext, StoredImage
from .method_builder import build_parts
from .part import Batch, Outputs, Part, PassStage, Stage
from .scenario import Scenario


class Learner(BaseLearner):
    """Trains an mmseg ``EncoderDecoder`` through a scenario, by calling the parts of a method.

    Args:
        model: The segmentor, with one output for each class of ``scenario``. It is changed in place.
        scenario: The classes or domains of each step.
        method: The config of each part, by name.
        half_dtype: The dtype in which to run the networks, if not float32.
    """

    def __init__(
        self,
        model: nn.Module,
        scenario: Scenario,
        method: Mapping[str, dict | None],
        half_dtype: torch.dtype | None = None,
    ) -> None:
        check_can_grow(model, len(scenario.classes))
        parts = build_parts(method)
        capabilities = {name for part in parts.values() for name in part.provides}
        super().__init__(model, scenario, capabilities, half_dtype)
        self.parts = nn.ModuleDict(parts)
        self._student = FeatureExtractor(model, ())

    @property
    def method(self) -> list[Part]:
        """The parts, in order."""
        return list(self.parts.values())  # type: ignore[arg-type]

    @property
    def tapped_modules(self) -> list[str]:
        """The names of the modules whose outputs the parts read."""
        return self._student.hooked_modules

    def get_stored_images(self) -> list[StoredImage]:
        return [image for part in self.method for image in part.get_stored_images()]

    def initialize_model(self, step: int = -1, weights: Mapping[str, Tensor] | None = None) -> None:
        """Attach the method to the model as it stands after ``step``.

        Args:
            step: The last trained step; -1 if there is none.
            weights: An mmseg state dict, with the classifier's rows in the scenario's order.
        """
        self.context = StepContext(step)
        self.has_trained_head = weights is not None
        seen = self.scenario.get_seen_classes(max(step, 0))
        resize_classifiers(self.model, len(seen))
        if weights is not None and step >= 0:
            self.model.load_state_dict(reorder_classes(weights, self.scenario.classes, seen))
        elif weights is not None:
            self.model.load_state_dict(reset_class_dependent_weights(self.model, weights))
        self.memory_format = apply_memory_format(self.model, self._run_heads)
        for part in self.method:
            part.attach(self)
        for growable in get_growables(self.model):
            growable.check_method(self.capabilities)
        taps = dict.fromkeys(name for part in self.method for name in part.taps)
        self._student = FeatureExtractor(self.model, list(taps))

    def begin_step(self, context: StepContext | None = None) -> None:
        """Move to the next step: take the teacher, grow the heads, and let the parts act.

        Args:
            context: The next step's context. The default has no information about its data.
        """
        for part in self.method:
            part.before_boundary(self)
        for part in self.method:
            part.at_boundary(self)
        self.context = context or StepContext(self.step + 1)
        if self.step > 0 and any(part.needs_teacher for part in self.method):
            self._teacher = self._make_teacher()
        resize_classifiers(self.model, len(self.scenario.get_seen_classes(self.step)))
        if self.step > 0:
            # An auxiliary head has no teacher, and would learn that old classes are background.
            for head in list(get_heads(self.model).values())[1:]:
                head.requires_grad_(False)
        for part in self.method:
            part.before_step(self)
        self.model.to(memory_format=self.memory_format)

    def prepare_training(self) -> None:
        """Prepare the heads and the parts, before DDP and the optimizer are built."""
        for growable in get_growables(self.model, auxiliary=True):
            growable.prepare_training()
        for part in self.method:
            part.before_training(self)

    def finish_training(self) -> None:
        """Broadcast the main process's buffers, and call the parts' ``after_training``."""
        for buffer in self.model.buffers():
            broadcast(buffer)
        for part in self.method:
            part.after_training(self)

    def use_loss_scaler(self, loss_scaler: Any) -> None:
        """Tell the parts which ``GradScaler``, if any, the optimizer uses."""
        self.context = replace(self.context, loss_scaler=loss_scaler)

    def stages(self) -> list[Stage]:
        """Return the current step's stages: early passes, the gradient stage, then the other passes."""
        stages = dict.fromkeys(stage for part in self.method for stage in part.stages(self))
        if not (stages or 'fit' in self.capabilities):
            raise InputError('method has no part that trains: add one, such as PixelLoss.')
        return sorted(stages, key=_get_stage_order)

    def end_step(self) -> None:
        """Let the parts finish the step, and release the teacher."""
        for part in self.method:
            part.after_step(self)
        self._teacher = None
        self.has_trained_head = True

    def export_state_dict(self) -> dict[str, Tensor]:
        """Return a state dict for the config's unmodified model, with outputs in the dataset's order."""
        state = dict(self.model.state_dict())
        for part in self.method:
            part.export_state_dict(self, state)
        seen = self.scenario.get_seen_classes(self.step)
        return reorder_classes(state, seen, self.scenario.classes)

    def get_part_states(self) -> dict[str, dict[str, Any]]:
        """Return each part's state, under the key ``name:type``."""
        return {_get_part_key(k, part): dict(part.state_dict()) for k, part in self.parts.items()}

    def load_part_states(
        self, states: Mapping[str, dict[str, Any]], only_remembered: bool = False
    ) -> None:
        """Restore the parts whose type the saved method had too. The others start empty.

        Args:
            states: As returned by :meth:`get_part_states`.
            only_remembered: Whether to skip the parts whose state depends on the step's structure.

        Raises:
            InputError: A part's stored state does not load.
        """
        for name, part in self.parts.items():
            if only_remembered and not part.remembered:
                continue
            if key := self._find_state_key(name, states):
                try:
                    part.load_state_dict(states[key])
                except (RuntimeError, KeyError, TypeError, AttributeError) as error:
                    raise InputError(
                        f"The checkpoint's state {key!r} does not load into method.{name}: {error!r}"
                    ) from error

    def train(self, mode: bool = True) -> 'Learner':
        super().train(mode)
        if self.frozen_statistics:
            for module in self.model.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def forward(self, images: Tensor, labels: Tensor, mode: str = 'loss') -> dict[str, Tensor]:
        """Return the losses of (B, 3, H, W) normalized ``images`` and (B, H, W) ``labels``."""
        batch, features = self.forward_networks(images, labels)
        losses = self._compute_auxiliary_losses(features, batch.labels) if self.step == 0 else {}
        logits, align_corners = batch.student.logits, self.model.decode_head.align_corners
        cross_entropy = PixelCrossEntropy(logits, batch.labels, self.num_old, align_corners)
        batch.cross_entropy = cross_entropy
        with self._autocast(images):
            for growable in get_growables(self.model):
                losses |= growable.compute_extra_losses(features, cross_entropy)
        with torch.autocast(images.device.type, enabled=False):
            for part in self.method:
                for name, value in part.losses(self, batch).items():
                    losses[name] = losses[name] + value if name in losses else value
            if cross_entropy.deferred_weights:  # No part has computed the cross-entropy.
                losses['loss_hard_pixels'] = pixel_loss(logits, cross_entropy.take_targets())
        return losses

    def forward_for_statistics(self, images: Tensor, labels: Tensor, early: bool) -> Batch:
        """Return a pass's batch, with the outputs of the teacher if ``early``, else of the student."""
        network = self._teacher if early else self._get_network()
        assert network is not None, 'an early pass needs a part with needs_teacher'
        images = images.to(memory_format=self.memory_format)
        with self._autocast(images):
            outputs = Outputs(*network(images)[1:])
        return Batch(images, labels, outputs, outputs if early else None)

    def forward_networks(self, images: Tensor, labels: Tensor) -> tuple[Batch, Any]:
        """Run both networks and the label policy; return the batch and the input of the heads."""
        images, teacher = images.to(memory_format=self.memory_format), None
        with self._autocast(images):
            if self._teacher is not None:
                with torch.no_grad():
                    teacher = Outputs(*self._teacher(images)[1:])
            features, logits, taps = self._get_network()(images)
        batch = Batch(images, labels, Outputs(logits, taps), teacher)
        for part in self.method:
            batch.labels = part.relabel(self, batch)
        return batch, features

    def _find_state_key(self, name: str, states: Mapping[str, dict[str, Any]]) -> str | None:
        """Return the key of the part ``name``, which the config may have renamed since."""
        if (exact_key := _get_part_key(name, self.parts[name])) in states:
            return exact_key
        for key in states:
            stored_name, _, type_name = key.rpartition(':')
            if stored_name not in self.parts and type_name == type(self.parts[name]).__name__:
                return key
            if stored_name == name and states[key] and type_name not in MODELS:
                raise InputError(
                    f"The checkpoint's state of method.{name} is that of {type_name}, which is not "
                    'registered: restore that class name, or rename the entry to start it empty.'
                )
        return None

    def _get_network(self) -> Callable[[Tensor], tuple]:
        return next(filter(None, (part.get_network(self) for part in self.method)), self._student)

    def _run_heads(self, images: Tensor) -> list[Tensor]:
        features = self.model.extract_feat(images)
        return [head(features) for head in get_heads(self.model).values()]

    def _autocast(self, images: Tensor) -> torch.autocast:
        return autocast(images.device, self.half_dtype)

    def _make_teacher(self) -> FeatureExtractor:
        model = copy_and_fold(self.model, keep=self.tapped_modules)
        teacher = FeatureExtractor(model, list(self._student.modules))
        classifiers = get_trained_classifiers(teacher.model)
        for module in teacher.model.modules():
            # A head may run its classifier in float32.
            if type(module) is nn.Conv2d and module not in classifiers:
                module.to(dtype=self.half_dtype, memory_format=self.memory_format)  # type: ignore[call-overload]
        return teacher

    def _compute_auxiliary_losses(self, features: Any, labels: Tensor) -> dict[str, Tensor]:
        losses = {}
        for name, head in list(get_heads(self.model).items())[1:]:
            with self._autocast(labels):
                logits = head(features)
            cross_entropy = PixelCrossEntropy(logits, labels, 0, head.align_corners)
            losses[f'loss_{name}'] = pixel_loss(
                logits, cross_entropy.take_targets(head.loss_decode)
            )
        return losses


def _get_stage_order(stage: Stage) -> int:
    if isinstance(stage, PassStage):
        return -1 if stage.early else 1
    return 0


def _get_part_key(name: str, part: nn.Module) -> str:
    return f'{name}:{type(part).__name__}'
