"""Extraction of a segmentor's intermediate features by module name."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from .dummy_forward import run_dummy_forward
from .growable import as_growable
from .module_replacement import match_modules

HEAD_FEATURES = 'features'
"""The feature name for the input of the decode head's classifier (before dropout) or tokens."""

BEFORE_ACTIVATION = ':before_activation'
"""A suffix on a module name that selects its outputs before their last activation."""

_Key = tuple[str, int]
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.SiLU, nn.GELU, nn.Hardswish)


class FeatureExtractor:
    """Runs a segmentor and collects the outputs of the named modules.

    Args:
        model: An ``EncoderDecoder``.
        names: Module name patterns, optionally ending in ``BEFORE_ACTIVATION``, or ``HEAD_FEATURES``.
            A module that returns several maps, as a backbone does, contributes each of them.
    """

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        self.model = model
        self.modules: dict[str, list[str]] = {name: [] for name in names}
        for name in names:
            if name != HEAD_FEATURES:
                pattern = name.removesuffix(BEFORE_ACTIVATION)
                self.modules[name] = match_modules(model, pattern, 'taps')
        # The outputs that an in-place activation overwrites, and that must therefore be copied.
        self._overwritten: set[_Key] = set()
        # For each output that is needed before its activation: that module's name and call count.
        self._activations: dict[_Key, _Key] = {}
        if any(name.endswith(BEFORE_ACTIVATION) for name in names):
            self._activations = run_dummy_forward(model, self._find_activations)
        self._overwritten = set()
        if names:  # The first pass finds the overwritten outputs.
            run_dummy_forward(model, self)

    @property
    def hooked_modules(self) -> list[str]:
        """The names of the modules that have hooks."""
        activations = [name for name, _ in self._activations.values()]
        return [*(name for names in self.modules.values() for name in names), *activations]

    def __call__(self, images: Tensor) -> tuple[Any, Tensor, dict[str, list[Tensor]]]:
        """Return the input of the heads, the low-resolution logits, and the features by name."""
        outputs: dict[str, list[Tensor]] = {name: [] for name in self.modules}
        versions: list[tuple[_Key, Tensor, int]] = []

        inputs: dict[Any, Tensor] = {}
        calls: Counter[str] = Counter()

        def record_input(name: str, _module: nn.Module, args: tuple[Tensor]) -> None:
            calls[name] += 1
            if (name, calls[name]) in self._activations.values():
                inputs[name, calls[name]] = args[0].clone()

        def record_output(name: str, _module: Any, _inputs: Any, output: Any) -> None:
            for value in output if isinstance(output, tuple | list) else [output]:
                if isinstance(value, Tensor):
                    key = (name, len(outputs[name]))
                    value = inputs.get(self._activations.get(key), value)
                    versions.append((key, value, value._version))
                    outputs[name].append(value.clone() if key in self._overwritten else value)

        with ExitStack() as hooks:
            for name, modules in self.modules.items():
                for module in map(self.model.get_submodule, modules):
                    hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
            for name in {name for name, _ in self._activations.values()}:
                module = self.model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(record_input, name)))
            if HEAD_FEATURES in outputs:
                hook = partial(record_output, HEAD_FEATURES, None, None)
                hooks.enter_context(as_growable(self.model.decode_head).register_feature_hook(hook))
            features = self.model.extract_feat(images)
            logits = self.model.decode_head(features)
        self._overwritten = {key for key, value, version in versions if value._version != version}
        return features, logits, outputs

    def _find_activations(self, images: Tensor) -> dict[_Key, _Key]:
        producers: dict[Tensor, _Key] = {}
        calls: Counter[str] = Counter()

        def record_producer(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
            calls[name] += 1
            producers[output] = (name, calls[name])

        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if isinstance(module, _ACTIVATIONS):
                    hooks.enter_context(
                        module.register_forward_hook(partial(record_producer, name))
                    )
            outputs = self(images)[2]
        return {
            (name, index): producers[feature]
            for name in outputs
            for index, feature in enumerate(outputs[name])
            if name.endswith(BEFORE_ACTIVATION) and feature in producers
        }
