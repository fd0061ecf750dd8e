"""The part that inserts RC blocks into an mmseg model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmseg.registry import MODELS
from torch import Tensor

from ...models import RCConv
from ...models.utils.conv_bn_fusion import find_rc_pairs, insert_rc_blocks
from ...ops import compute_channel_moments
from ...utils.validation import NonEmpty, NonNegativeInt
from ..context import BaseLearner
from ..part import Part, PassStage, Stage

_MAX_IMAGES = 256
_MOMENTS_KEY = ':moments'


@MODELS.register_module()
class RCBlocks(Part):
    """Replace conv + norm pairs by :class:`RCConv`, and consolidate them at every step transition.

    Args:
        modules: Names or shell-style patterns of convolutions, or of modules that contain some.
        first_step: The first step with two branches: 0 as published, or 1 to share step 0 with
            other methods.
        drop_path: Whether training drops branches at random.
        keep_function: Whether consolidation preserves the block's output; see :meth:`RCConv.consolidate`.
    """

    provides = ('layers',)
    requires = ('gradients',)

    def __init__(
        self,
        modules: str | NonEmpty[str],
        first_step: NonNegativeInt = 0,
        drop_path: bool = True,
        keep_function: bool = False,
    ) -> None:
        super().__init__()
        self.patterns = [modules] if isinstance(modules, str) else list(modules)
        self.first_step = first_step
        self.drop_path = drop_path
        self.keep_function = keep_function
        self.step_0 = None if first_step else Part.step_0
        self._moments: dict[str, Tensor] = {}
        self._norm_names: dict[str, str] = {}
        self._blocks: dict[str, RCConv] = {}

    def attach(self, learner: BaseLearner) -> None:
        self._norm_names = find_rc_pairs(learner.model, self.patterns)
        if learner.step >= self.first_step:
            self._insert_blocks(learner)

    def before_step(self, learner: BaseLearner) -> None:
        if learner.step == self.first_step:
            self._insert_blocks(learner)
        if learner.step > 0:
            for module in learner.model.modules():
                if isinstance(module, RCConv):
                    module.consolidate(self.keep_function)

    def stages(self, learner: BaseLearner) -> list[Stage]:
        """A folded block's norm needs the statistics of the merged output, which no branch has.

        With frozen statistics it keeps what it had, as every other norm does.
        """
        if not self._blocks or learner.frozen_statistics:
            return []
        zeros = partial(torch.zeros, dtype=torch.float64, device=learner.device)
        sums = {name: zeros(3, block.b.norm.num_features) for name, block in self._blocks.items()}
        finish, hooks = partial(self._store_moments, sums), partial(self._record_moments, sums)
        return [PassStage(lambda _: None, finish, limit=_MAX_IMAGES, watching=hooks)]

    @contextmanager
    def _record_moments(self, sums: dict[str, Tensor]) -> Iterator[None]:
        def add_moments(total: Tensor, _block: Any, _inputs: Any, output: Tensor) -> None:
            mean, variance = (x.double() for x in compute_channel_moments(output))
            total += torch.stack([mean, variance + mean.square(), torch.ones_like(mean)])

        with ExitStack() as hooks:
            for name, block in self._blocks.items():
                hooks.enter_context(block.register_forward_hook(partial(add_moments, sums[name])))
            yield

    def _store_moments(self, sums: dict[str, Tensor]) -> None:
        for name, total in sums.items():
            all_reduce(total)
            mean, square = total[:2] / total[2]
            if total[2].all():  # A block of an auxiliary head does not run.
                variance = (square - mean.square()).clamp_min(0)
                self._moments[name] = torch.stack([mean, variance]).float()

    def _insert_blocks(self, learner: BaseLearner) -> None:
        self._blocks = insert_rc_blocks(learner.model, self._norm_names, self.drop_path)
        for name, block in self._blocks.items():
            # Pretrained branches start as copies; an untrained head's are initialized independently.
            if not learner.has_trained_head and not name.startswith('backbone.'):
                block.reset_parameters()

    def export_state_dict(self, learner: BaseLearner, state: dict[str, Tensor]) -> None:
        for name, block in self._blocks.items():
            for key in block.state_dict(prefix=f'{name}.'):
                del state[key]
            moments = self._moments[name].to(learner.device) if name in self._moments else None
            conv, norm = block.fold_to_pair(moments)
            state.update(conv.state_dict(prefix=f'{name}.'))
            state.update(norm.state_dict(prefix=f'{self._norm_names[name]}.'))

    def get_extra_state(self) -> dict[str, dict[str, Tensor]]:
        blocks = {name: dict(block.state_dict()) for name, block in self._blocks.items()}
        return {**blocks, _MOMENTS_KEY: self._moments}

    def set_extra_state(self, state: dict[str, dict[str, Tensor]]) -> None:
        self._moments = dict(state.get(_MOMENTS_KEY, {}))
        # A block that the saved run lacked stays two copies of the original pair.
        for name in self._blocks.keys() & state.keys():
            self._blocks[name].load_state_dict(state[name])
