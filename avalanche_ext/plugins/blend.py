"""Pull a task's weights part of the way back to those it inherited."""

from typing import Any

import torch

from avalanche_ext.core.plan import Role
from avalanche_ext.core.slots import Values
from avalanche_ext.plugins.base import MethodPlugin, Strategy
from avalanche_ext.plugins.held_out import held_out_logits
from avalanche_ext.plugins.rounded_changes import first_rounded_step

KEPT_SHARES = (1.0, 0.8, 0.6, 0.4)


class BlendWithParent(MethodPlugin):
    """Fine-tuning on a small task overwrites what the parent knew of the same problem. Just before rounding begins,
    keep the share of the change that the held-out sample likes best.
    """

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.release()

    def release(self) -> None:
        self._start: Values = {}

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task = strategy.task
        inherited_head = all(name in task.parents for name in task.names(Role.HEAD))
        if self.enabled and task.held_out is not None and task.parents and inherited_head:
            self._start = {name: value for name, value in task.slots.snapshot().items() if value.is_floating_point()}

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._at_step = first_rounded_step(strategy)

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        task = strategy.task
        if not self._start or task.held_out is None or strategy.clock.train_exp_iterations + 1 != self._at_step:
            return
        x, y = task.held_out

        def blended(share: float) -> Values:
            return {name: torch.lerp(start, task.slots[name].detach(), share) for name, start in self._start.items()}

        def loss(share: float) -> float:
            return float(strategy._criterion(held_out_logits(strategy, task.label, blended(share), x, y), y))

        task.slots.assign(blended(min(KEPT_SHARES, key=loss)))
