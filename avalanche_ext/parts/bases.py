"""STIL's knowledge base, and GPM's memory: the directions that finished tasks' inputs take at each layer."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from avalanche_ext.core.subspace import fullness, new_basis
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.store.tasks import Store


class Bases(Part):
    """`state["bases"][weight]` lists b_1, b_2, ..., one per experience, and `state["tasks"]` says whose each is.

    b_j holds only what task j added. With `keep_subspaces`, `state["subspaces"][weight][j]` holds all that it uses.
    """

    def __init__(
        self, energy: float | Sequence[float], energy_step: float, samples: int, keep_subspaces: bool = False
    ) -> None:
        self.energy = [energy] if isinstance(energy, int | float) else list(energy)
        self.energy_step, self.samples, self.keep_subspaces = energy_step, samples, keep_subspaces
        self.state = {"bases": {}, "tasks": []}

    def after_storing(self, task: CurrentTask) -> None:
        names, rise = self.weights(task), self.energy_step * len(self.state["tasks"])
        for name, gram in task.trial().grams(names, self.samples).items():
            energy = min(1.0, self.energy[min(names.index(name), len(self.energy) - 1)] + rise)
            known = self.basis(name) if name in self.state["bases"] else None
            self.state["bases"].setdefault(name, []).append(new_basis(gram, energy, known))
            if self.keep_subspaces and known is not None and not task.unlabelled:
                subspaces = self.state.setdefault("subspaces", {}).setdefault(name, {})
                subspaces[task.label] = new_basis(gram, energy).half()
        self.state["tasks"].append(task.key)
        for parts in self.state["bases"].values():
            if len(parts) < len(self.state["tasks"]):  # This task never called the layer.
                parts.append(parts[0][..., :0].clone())

    def forget(self, task: int) -> None:
        """Later tasks rely on the directions that it added, so only those of the latest tasks open again."""
        for subspaces in self.state.get("subspaces", {}).values():
            subspaces.pop(task, None)
        owners = self.state["tasks"] = [None if owner == task else owner for owner in self.state["tasks"]]
        while owners and owners[-1] is None:
            owners.pop()
        self.state["bases"] = {name: parts[: len(owners)] for name, parts in self.state["bases"].items()}

    def fullness(self, store: Store) -> dict[str, float]:
        return {name: fullness(self.basis(name)) for name in self.state["bases"] if name in store.shared}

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

    def weights(self, task: CurrentTask) -> list[str]:
        """Heads get bases only while the stream may prove to have no task labels."""
        return task.matrices(Role.LAYER, Role.HEAD) if {task.label, *task.earlier} == {0} else task.names(Role.LAYER)
