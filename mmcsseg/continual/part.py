"""The base class of a method's parts, and the batches and stages that they work with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..models import PixelCrossEntropy
from .class_names import replace_names
from .context import BaseLearner, StoredImage


@dataclass
class Outputs:
    """One network's logits before upsampling, and its intermediate features by name in ``taps``."""

    logits: Tensor
    taps: dict[str, list[Tensor]] = field(default_factory=dict)


@dataclass
class Batch:
    """A batch, as parts receive it.

    Attributes:
        images: (B, 3, H, W), normalized.
        labels: (B, H, W) training channels, ``ANY_OLD`` or ``IGNORE``.
        student: The outputs of the model being trained.
        teacher: The teacher's outputs; None at step 0, and if no part needs a teacher.
        weights: A factor on the loss against the labels, broadcastable to their shape.
        indices: In a pass, each image's index in the step's dataset, which stored images follow.
        padding: In a pass, the (B, H, W) mask of padded pixels, if there are any.
        cross_entropy: In ``losses``, the cross-entropy of the student's logits and the final labels.
    """

    images: Tensor
    labels: Tensor
    student: Outputs
    teacher: Outputs | None
    weights: Tensor | float = 1.0
    indices: Sequence[int] = ()
    padding: Tensor | None = None
    cross_entropy: PixelCrossEntropy | None = None


@dataclass(frozen=True)
class GradientStage:
    """Train on the sum of the parts' losses."""


@dataclass(frozen=True)
class PassStage:
    """A no-gradient pass over the step's images, which are divided among the processes.

    The labels are the step's own, unchanged by any part.

    Attributes:
        observe: Called with each batch.
        finish: Called after the last batch.
        early: Whether to run before the gradient stage, with the teacher in place of the student.
            Any other pass runs after it, with the student alone.
        batch_size: The number of images per batch.
        limit: The maximum number of the step's images to read, evenly spaced.
        stored: Images of earlier steps to read too.
        watching: Returns a context manager that spans the pass, such as for hooks on the network.
        shareable: Whether adjacent stages may share one pass. The stage must read single images, no
            stored ones, and change no network. ``watching`` then also spans the images beyond ``limit``.
    """

    observe: Callable[[Batch], None]
    finish: Callable[[], None]
    early: bool = False
    batch_size: int = 1
    limit: int | None = None
    stored: Sequence[StoredImage] = field(default=(), compare=False)
    watching: Callable[[], AbstractContextManager] = nullcontext
    shareable: bool = False


Stage = GradientStage | PassStage


class Part(nn.Module):
    """One component of a method. Register a subclass in mmseg's ``MODELS`` and override what it needs.

    Parts are called in the order in which the config's ``method`` lists them. What a part keeps in
    its ``state_dict()`` is saved in checkpoints.

    Attributes:
        needs_teacher: Whether the previous step's model must run on every batch.
        taps: Names of the modules whose outputs the part reads.
        provides, requires: Keys of ``method_builder.CAPABILITIES``, used to reject incompatible parts.
        step_0: What the part does to the weights at step 0, or None for nothing. Methods that agree
            on it can share that step. The default means that it depends on the part's arguments.
        remembered: The attributes, of tensors and plain data, that checkpoints keep.
    """

    needs_teacher: bool = False
    taps: Sequence[str] = ()
    provides: Sequence[str] = ()
    requires: Sequence[str] = ()
    step_0: str | None = 'unknown'
    remembered: Sequence[str] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # torch saves an extra state only for a class that has these two methods.
        if cls.remembered and cls.get_extra_state is nn.Module.get_extra_state:
            cls.get_extra_state = Part._get_remembered  # type: ignore[method-assign,assignment]
            cls.set_extra_state = Part._set_remembered  # type: ignore[method-assign,assignment]

    def attach(self, learner: BaseLearner) -> None:
        """Change or check the model once, after its weights are initialized or loaded."""

    def catch_up(self, learner: BaseLearner, step: int) -> list[PassStage]:
        """Return the passes to run over an earlier ``step`` that another method has trained."""
        return []

    def before_boundary(self, learner: BaseLearner) -> None:
        """Rewrite the last step's model in a way that changes no prediction."""

    def at_boundary(self, learner: BaseLearner) -> None:
        """Inspect the previous step's model, as the teacher will copy it."""

    def before_step(self, learner: BaseLearner) -> None:
        """Act at the start of a step, once the teacher is taken and the classifier has grown."""

    def stages(self, learner: BaseLearner) -> list[Stage]:
        """Return the stages that this part needs the step to have, without side effects."""
        return []

    def before_training(self, learner: BaseLearner) -> None:
        """Freeze parameters or hook their gradients, just before the optimizer is built."""

    def get_network(self, learner: BaseLearner) -> Callable[[Tensor], tuple] | None:
        """Return a replacement for the student's forward: images to (features, logits, taps)."""
        return None

    def get_stored_images(self) -> list[StoredImage]:
        """Return the exemplars of earlier steps that the part stores."""
        return []

    def relabel(self, learner: BaseLearner, batch: Batch) -> Tensor:
        """Return the labels that later parts, and all losses, see. It may scale ``batch.weights``."""
        return batch.labels

    def losses(self, learner: BaseLearner, batch: Batch) -> dict[str, Tensor]:
        """Return scalars to log. Those with ``loss`` in their name are summed and minimized."""
        return {}

    def after_training(self, learner: BaseLearner) -> None:
        """Act at the end of the gradient stage, before any pass that follows it."""

    def after_step(self, learner: BaseLearner) -> None:
        """Act at the end of a step, before it is evaluated and saved."""

    def facts(self, learner: BaseLearner) -> dict[str, Any]:
        """Return plain data to record with the step's metrics."""
        return {}

    def export_state_dict(self, learner: BaseLearner, state: dict[str, Tensor]) -> None:
        """Undo in the model's state dict whatever :meth:`attach` did to its structure."""

    @classmethod
    def rename_classes(cls, state: Any, new_names: Mapping[str, str]) -> Any:
        """Return the stored ``state``, a dict of the ``remembered`` attributes, with new class names.

        By default the keys of dict attributes and the items of list attributes are renamed.
        """
        if not (cls.remembered and isinstance(state, dict)):
            return state
        return {name: replace_names(value, new_names) for name, value in state.items()}

    def _get_remembered(self) -> Any:
        return {name: getattr(self, name) for name in self.remembered}

    def _set_remembered(self, state: Any) -> None:
        for name in self.remembered:
            setattr(self, name, state[name])
