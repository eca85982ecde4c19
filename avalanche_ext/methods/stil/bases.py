"""Algorithm 2: the directions that finished tasks' inputs take at each layer. GPM uses it too.

A basis has the shape (groups, inputs, k). `groups` is 1 except in grouped convolutions.
"""

import math
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from avalanche_ext.arguments import number
from avalanche_ext.core.batched import as_numbers
from avalanche_ext.core.directions import in_8_bits
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role
from avalanche_ext.store.tasks import Store

EnergyStep = Annotated[float, number("in [0, 1)", lambda value: 0 <= value < 1)]
CENTRED_ENERGY: dict[str, dict[str, Any]] = {"centred": {"centred": False}}


def new_basis(inputs: InputGram, energy: float, centred: bool, known: Tensor | None = None) -> Tensor:
    """The fewest directions that, together with the `known` ones, hold the share `energy` of the inputs R.

    They span the subspace of Eq. 16, and come from the SVD of R (Eq. 17), or of R - R B Bᵀ (Eq. 19). The mean of R can
    fill that share alone. So if `centred`, what is left open is measured against the variance of R, and not ‖R‖².
    """
    whole = inputs.variance if centred else inputs.energy
    return inputs.basis(unprotected=(1 - energy) * whole, outside=known)  # Eq. 18 and 20


class Bases(Part):
    """`state["bases"][weight]` lists b_1, b_2, ..., one per experience, and `state["tasks"]` says whose each is.

    b_j holds only what task j added. With `keep_subspaces`, `state["subspaces"][weight][j]` holds all that it uses.
    Those only choose which part of B opens, and protect nothing, so 8 bits are enough for them.

    Tasks share no head, so `state["heads"][j][weight]` has the bases of task j's own, for when it is trained further.
    """

    def __init__(
        self,
        energy: float | Sequence[float],
        energy_step: float,
        samples: int,
        centred: bool,
        keep_subspaces: bool = False,
    ) -> None:
        self.energy = [energy] if isinstance(energy, int | float) else list(energy)
        self.energy_step, self.samples, self.centred = energy_step, samples, centred
        self.keep_subspaces = keep_subspaces
        self.state = {"bases": {}, "tasks": [], "heads": {}}

    def after_storing(self, task: CurrentTask) -> None:
        names, rise = task.matrices(Role.LAYER, Role.HEAD), self.energy_step * len(self.state["tasks"])
        for name, inputs in task.trial().grams(names, self.samples):
            energy = min(1.0, self.energy[min(names.index(name), len(self.energy) - 1)] + rise)
            known = self.protecting(name, task.label)
            added = new_basis(inputs, energy, self.centred, known)
            if task.role(name) == Role.HEAD:
                head = self.state["heads"].setdefault(task.label, {})
                head[name] = added if known is None else torch.cat([known, added], dim=-1)
                continue
            self.state["bases"].setdefault(name, []).append(added)
            if self.keep_subspaces and known is not None and not task.returning:
                subspaces = self.state.setdefault("subspaces", {}).setdefault(name, {})
                subspaces[task.label] = in_8_bits(new_basis(inputs, energy, self.centred))
        self.state["tasks"].append(task.key)
        for parts in self.state["bases"].values():
            if len(parts) < len(self.state["tasks"]):  # This task never called the layer.
                parts.append(parts[0][..., :0].clone())

    def basis(self, name: str, without: Collection[int] = ()) -> Tensor:
        """B = [b_1, b_2, ...] (Eq. 21), leaving out what the tasks `without` added."""
        parts = zip(self.state["tasks"], self.state["bases"][name], strict=False)
        return torch.cat([part[..., :0] if task in without else part for task, part in parts], dim=-1)

    def added_by(self, name: str, task: int) -> Tensor:
        return self.basis(name, without=set(self.state["tasks"]) - {task})

    def subspace(self, name: str, task: int) -> Tensor:
        """All the directions that a task's inputs take. Where they were not kept, those that it added stand in."""
        kept = self.state.get("subspaces", {}).get(name, {})
        return normalize(kept[task].float(), dim=1) if task in kept else self.added_by(name, task)

    def protecting(self, name: str, task: int, without: Collection[int] = ()) -> Tensor | None:
        """B or, for a head, the bases of that task's earlier data. None if the weight's inputs were never seen."""
        return self.basis(name, without) if name in self.state["bases"] else self.state["heads"].get(task, {}).get(name)

    def forget(self, task: int) -> None:
        """Later tasks rely on the directions that a task added, so only those of the latest tasks open again."""
        self.state["heads"].pop(task, None)
        for subspaces in self.state.get("subspaces", {}).values():
            subspaces.pop(task, None)
        owners = self.state["tasks"] = [None if owner == task else owner for owner in self.state["tasks"]]
        while owners and owners[-1] is None:
            owners.pop()
        self.state["bases"] = {name: parts[: len(owners)] for name, parts in self.state["bases"].items()}

    def fullness(self, store: Store) -> dict[str, float]:
        """The share of each layer's input directions that B spans."""
        names = [name for name in self.state["bases"] if name in store.shared]
        ranks = as_numbers([self.basis(name).square().sum() for name in names])
        widths = [math.prod(self.state["bases"][name][0].shape[:2]) for name in names]
        return {name: min(1.0, round(rank) / width) for name, rank, width in zip(names, ranks, widths, strict=True)}
