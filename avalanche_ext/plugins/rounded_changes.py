"""Store what a task changed with that task, rounded to fit a number of bytes."""

from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core import rounding
from avalanche_ext.core.masks import through_mask
from avalanche_ext.core.memory import ORIGIN, ZERO
from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.errors import InputError, require
from avalanche_ext.plugins.base import MethodPlugin, Strategy, planned_steps

DEFAULT_BITS = 4
MIN_BITS = 0.125
# The last part of a task trains through the rounding, which then has room to move a little.
ROUNDED_SHARE = 0.1
HEADROOM = 0.96


def first_rounded_step(strategy: Strategy) -> int:
    return max(1, int((1 - ROUNDED_SHARE) * planned_steps(strategy)))


class RoundedChanges(MethodPlugin):
    def __init__(self, task_bytes: int | None) -> None:
        super().__init__()
        require(task_bytes is None or task_bytes > 0, "task_bytes", task_bytes, "positive or None")
        self.task_bytes = task_bytes
        self.release()

    def release(self) -> None:
        self._steps: dict[str, float] = {}
        self._references: dict[str, Tensor] = {}
        self._residuals: dict[str, Tensor] = {}

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task = strategy.task
        rounded = task.names(Policy.ROUNDED, Policy.MASKED_ROUNDED)
        weights = sum(task.slots[name].numel() for name in rounded)
        # Frozen weights are stored once, in the origin.
        exact = sum(task.slots[name].nbytes for name in task.names(Policy.PER_TASK) if task.roles[name] != Role.FROZEN)
        self._mask_bytes = sum(task.slots[name].numel() // 8 + 32 for name in task.names(Policy.MASKED_ROUNDED))
        overhead = self._mask_bytes + 32 * len(rounded)
        least = exact + overhead + int(weights * MIN_BITS / 8)
        if self.task_bytes is not None and self.task_bytes < least:
            raise InputError(
                f"task_bytes={self.task_bytes} is too few: a task's biases, norm layers and buffers take {exact} "
                f"bytes, and its masks {self._mask_bytes}. Allow at least {least}."
            )
        self._budget = overhead + weights * DEFAULT_BITS // 8 if self.task_bytes is None else self.task_bytes - exact

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._round_from = first_rounded_step(strategy)

    @torch.no_grad()
    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if strategy.clock.train_exp_iterations + 1 < self._round_from:
            return
        slots = strategy.task.slots
        if not self._steps:
            changes = self._changes(strategy)
            self._steps = rounding.choose_steps(changes, int(HEADROOM * (self._budget - self._mask_bytes)))
            self._residuals = {name: torch.zeros_like(change) for name, change in changes.items()}
        # Straight through: what rounding drops is carried over to the next step.
        for name, step in self._steps.items():
            change = self._residuals[name].add_(slots[name]).sub_(self._references[name])
            rounded = rounding.levels(change, step).mul_(step)
            change.sub_(rounded)
            torch.add(self._references[name], rounded, out=slots[name])

    @torch.no_grad()
    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task = strategy.task
        changes, budget = self._changes(strategy), self._budget - task.mask_bytes
        # Values on the grid would all survive a coarser one until, at twice the step, most vanish at once.
        for name, residual in self._residuals.items():
            changes[name] += residual
        packed = rounding.pack_within(changes, self._steps or rounding.choose_steps(changes, budget), budget)
        for name, change in changes.items():
            task.changes[name] = strategy.memory.add_change(self._parent(strategy, name), change.shape, packed[name])

    def _changes(self, strategy: Strategy) -> dict[str, Tensor]:
        task, memory = strategy.task, strategy.memory
        for name in task.names(Policy.ROUNDED, Policy.MASKED_ROUNDED):
            parent = self._parent(strategy, name)
            reference = torch.zeros_like(task.slots[name]) if parent == ZERO else memory.rebuild(name, parent)
            if name in task.masks:
                reference = through_mask(reference, task.masks[name], memory.base(name))
            self._references[name] = reference
        changes = {name: task.slots[name] - reference for name, reference in self._references.items()}
        strategy.require_finite(*changes.values())
        return changes

    def _parent(self, strategy: Strategy, name: str) -> int:
        """A random initialisation is not worth storing: a task that starts from one rounds its weights themselves."""
        task, memory = strategy.task, strategy.memory
        parent = task.start_change(memory, name)
        if parent == ORIGIN and (not memory.state["pretrained"] or task.roles[name] == Role.HEAD):
            return ZERO
        return parent if memory.rebuild(name, parent).shape == task.slots[name].shape else ZERO
