"""STIL's knowledge base, and GPM's memory: the directions that finished tasks' inputs take at each layer."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.core.subspace import InputGram, collect_grams, fullness, new_basis
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy, sample_batches


class Bases(MethodPlugin):
    """`state["bases"][weight]` lists b_1, b_2, ..., one per experience, and `state["tasks"]` says whose each is.

    b_j holds only what task j added. With `keep_subspaces`, `state["subspaces"][weight][j]` holds all that it uses.
    """

    def __init__(
        self, energy: float | Sequence[float], energy_step: float, samples: int, keep_subspaces: bool = False
    ) -> None:
        super().__init__()
        self.energy = [energy] if isinstance(energy, int | float) else list(energy)
        require(bool(self.energy) and all(0 < e <= 1 for e in self.energy), "energy", energy, "in (0, 1]")
        require(0 <= energy_step < 1, "energy_step", energy_step, "in [0, 1)")
        require(samples > 0, "basis_samples", samples, "positive")
        self.energy_step, self.samples, self.keep_subspaces = energy_step, samples, keep_subspaces
        self.state = {"bases": {}, "tasks": []}

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        names, rise = self.weights(strategy), self.energy_step * len(self.state["tasks"])
        for name, gram in task_grams(strategy, names, self.samples).items():
            energy = min(1.0, self.energy[min(names.index(name), len(self.energy) - 1)] + rise)
            known = self.basis(name) if name in self.state["bases"] else None
            self.state["bases"].setdefault(name, []).append(new_basis(gram, energy, known))
            if self.keep_subspaces and known is not None and not strategy.task.continues:
                subspaces = self.state.setdefault("subspaces", {}).setdefault(name, {})
                subspaces[strategy.task.label] = new_basis(gram, energy).half()
        self.state["tasks"].append(strategy.task_name())
        for parts in self.state["bases"].values():
            if len(parts) < len(self.state["tasks"]):  # This task never called the layer.
                parts.append(parts[0][..., :0].clone())

    def basis(self, name: str, without: Collection[int] = ()) -> Tensor:
        """B (groups, width, k), less what the tasks `without` added."""
        parts = zip(self.state["tasks"], self.state["bases"][name], strict=False)
        return torch.cat([part[..., :0] if task in without else part for task, part in parts], dim=-1)

    def added_by(self, name: str, task: int) -> Tensor:
        return self.basis(name, without=set(self.state["tasks"]) - {task})

    def subspace(self, name: str, task: int) -> Tensor:
        """What `task` added stands in where no subspace was kept. For the first task the two are the same."""
        kept = self.state.get("subspaces", {}).get(name, {})
        return kept[task].float() if task in kept else self.added_by(name, task)

    def fullness(self, strategy: Strategy) -> dict[str, float]:
        projected = [name for name in self.state["bases"] if strategy.role_and_policy(name)[1] == Policy.PROJECTED]
        return {name: fullness(self.basis(name)) for name in projected}

    def weights(self, strategy: Strategy) -> list[str]:
        """Heads get bases only while the stream may prove to have no task labels."""
        task = strategy.task
        unlabelled = {task.label, *strategy.memory.tasks} == {0}
        names = task.names(Policy.PROJECTED, Role.HEAD) if unlabelled else task.names(Policy.PROJECTED)
        return [name for name in names if task.slots[name].dim() > 1]


def task_grams(strategy: Strategy, names: Collection[str], samples: int) -> dict[str, InputGram]:
    """The Gram matrices of the current task's inputs to the weights `names`."""
    samples = min(samples, len(strategy.adapted_dataset))
    batches = (x for x, _ in sample_batches(strategy.adapted_dataset, samples, strategy.device))
    with strategy.showing(strategy.task.label, {}) as forward:
        return collect_grams(strategy.task.slots, names, forward, batches, samples)
