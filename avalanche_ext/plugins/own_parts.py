"""What a STIL task learns inside earlier tasks' subspaces stays with that task, so no earlier task reads it."""

from typing import Any

import torch

from avalanche_ext.core import rounding
from avalanche_ext.core.memory import ZERO
from avalanche_ext.core.plan import Policy
from avalanche_ext.core.subspace import component
from avalanche_ext.plugins.base import MethodPlugin, Strategy
from avalanche_ext.plugins.orthogonal import OrthogonalSteps

BITS_PER_WEIGHT = 4


class OwnParts(MethodPlugin):
    """Splits each weight's change. The part outside the bases joins the shared weight, and the rest is rounded."""

    def __init__(self, steps: OrthogonalSteps) -> None:
        super().__init__()
        self.steps = steps

    @torch.no_grad()
    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        starts = {name: self.steps.projected[name].start for name in self.steps.opened}
        inside = {name: component(task.slots[name] - starts[name], basis) for name, basis in self.steps.opened.items()}
        strategy.require_finite(*inside.values())
        budget = sum(32 + part.numel() * BITS_PER_WEIGHT // 8 for part in inside.values())
        packed = rounding.pack_within(inside, rounding.choose_steps(inside, budget), budget)
        for name in task.names(Policy.PROJECTED):
            weight, parent = task.slots[name], task.parents.get(name)
            change = ZERO if parent is None else memory.state["tasks"][parent]["changes"].get(name, ZERO)
            shared = weight - inside.get(name, 0) - (0 if change == ZERO else memory.rebuild(name, change))
            if packed.get(name):
                change = memory.add_change(change, weight.shape, packed[name])
            if change != ZERO:
                task.changes[name] = change
                memory.state["shared"] = {**memory.state["shared"], name: shared}
                weight.copy_(shared + memory.rebuild(name, change))
