"""Algorithm 2: the directions that finished tasks' inputs take at each layer. GPM and its successors use it too.

A basis has the shape (groups, inputs, k). `groups` is 1 except in grouped convolutions.
"""

import math
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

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


class BasisSettings(Protocol):
    energy: float | Sequence[float]
    energy_step: float
    centred: bool
    basis_samples: int


def unprotected_energy(inputs: InputGram, energy: float, centred: bool) -> Tensor:
    """Eq. 18 and 20: what the bases may leave open of the inputs R, if they are to hold the share `energy`.

    The mean of R can fill that share alone. So if `centred`, the rest is measured against the variance, and not ‖R‖².
    """
    return (1 - energy) * (inputs.variance if centred else inputs.energy)


def blank_adapters(task: CurrentTask) -> dict[str, str]:
    """By the B of each of PEFT's LoRA adapters that is still zero, its A."""
    layers = task.matrices(Role.LAYER)
    pairs = {name: name.replace(".lora_B.", ".lora_A.") for name in layers if ".lora_B." in name}
    return {b: a for b, a in pairs.items() if a in layers and not task.tensors[b].any()}


class Bases(Part):
    """Grows each layer's basis after every task, by the `energy`, `energy_step`, `centred` and `basis_samples` of the
    plugin that it is given.

    `state["bases"][weight]` lists b_1, b_2, ..., one per experience, and `state["tasks"]` says whose each is. b_j holds
    only what task j added. With `keep_subspaces`, `state["subspaces"][weight][j]` holds all that it uses. Those only
    choose which part of B opens, and protect nothing, so 8 bits are enough for them.

    Tasks share no head, so `state["heads"][j][weight]` has the bases of task j's own, for when it is trained further.
    """

    def __init__(self, settings: BasisSettings, keep_subspaces: bool = False) -> None:
        self.energy = [settings.energy] if isinstance(settings.energy, int | float) else list(settings.energy)
        self.energy_step, self.samples, self.centred = settings.energy_step, settings.basis_samples, settings.centred
        self.keep_subspaces = keep_subspaces
        self.state = {"bases": {}, "tasks": [], "heads": {}}

    def grow(self, inputs: InputGram, known: Tensor, unprotected: Tensor) -> tuple[Tensor, Tensor | None]:
        """The directions that a task adds to the `known` ones, so that at most `unprotected` of its inputs' energy lies
        outside. They span the subspace of Eq. 16, and come from the SVD of R - R B Bᵀ (Eq. 17 and 19).

        Override it to choose others, or to return beside them what `needs` is to give for this task.
        """
        return inputs.basis(unprotected, outside=known), None

    def after_storing(self, task: CurrentTask) -> None:
        names, rise = task.matrices(Role.LAYER, Role.HEAD), self.energy_step * len(self.state["tasks"])
        blank = blank_adapters(task) if task.protects else {}
        for name, inputs in task.layer_inputs(names, self.samples):
            energy = min(1.0, self.energy[min(names.index(name), len(self.energy) - 1)] + rise)
            unprotected, known = unprotected_energy(inputs, energy, self.centred), self.protecting(name, task.label)
            if task.role(name) == Role.HEAD:
                head, added = self.state["heads"].setdefault(task.label, {}), inputs.basis(unprotected, known)
                head[name] = added if known is None else torch.cat([known, added], dim=-1)
                continue
            if name in blank:  # Its inputs will vanish once A has turned, so none of them needs protection.
                unprotected = 2 * inputs.energy
            old = inputs.empty_basis() if known is None else known
            added, needs = self.grow(inputs, old, unprotected.to(old.dtype).to(old.device))
            self.state["bases"].setdefault(name, []).append(added)
            if needs is not None:
                by_task = self.state.setdefault("needs", {}).setdefault(name, {})
                by_task[task.label] = needs + self.needs(name).get(task.label, 0)
            if self.keep_subspaces and known is not None and not task.returning:
                subspaces = self.state.setdefault("subspaces", {}).setdefault(name, {})
                subspaces[task.label] = in_8_bits(inputs.basis(unprotected))
        self.state["tasks"].append(task.key)
        for parts in self.state["bases"].values():
            if len(parts) < len(self.state["tasks"]):  # This task never called the layer.
                parts.append(parts[0][..., :0].clone())

    def basis(self, name: str, without: Collection[int] = (), where: Tensor | None = None) -> Tensor:
        """B = [b_1, b_2, ...] (Eq. 21), leaving out what the tasks `without` added. Or its directions `where` a mask of
        the shape (groups, k) is set.
        """
        parts = zip(self.state["tasks"], self.state["bases"][name], strict=False)
        basis = torch.cat([part[..., :0] if task in without else part for task, part in parts], dim=-1)
        return basis if where is None else (basis * where[:, None])[..., where.any(0)]

    def needs(self, name: str) -> dict[int, Tensor]:
        """By task, the number that `grow` gave each direction of B, as (groups, k). Later directions have 0."""
        count = sum(part.shape[-1] for part in self.state["bases"][name])
        kept = self.state.get("needs", {}).get(name, {})
        return {task: pad(own, (0, count - own.shape[-1])) for task, own in kept.items()}

    def added_by(self, name: str, task: int) -> Tensor:
        return self.basis(name, without=set(self.state["tasks"]) - {task})

    def subspace(self, name: str, task: int) -> Tensor:
        """All the directions that a task's inputs take. Where they were not kept, those that it added stand in."""
        kept = self.state.get("subspaces", {}).get(name, {})
        return normalize(kept[task].float(), dim=1) if task in kept else self.added_by(name, task)

    def protecting(self, name: str, task: int, without: Collection[int] = ()) -> Tensor | None:
        """B or, for a head, the bases of that task's earlier data. None if the weight's inputs were never seen."""
        return self.basis(name, without) if name in self.state["bases"] else self.state["heads"].get(task, {}).get(name)

    def strongest(self, name: str, task: int, share: float) -> Tensor:
        """Of what each experience added to `protecting`, the directions that held the most of its inputs."""
        parts = self.state["bases"].get(name) or [self.state["heads"][task][name]]
        return torch.cat([part[..., : round(share * part.shape[-1])] for part in parts], dim=-1)

    def forget(self, task: int) -> None:
        """Later tasks rely on the directions that a task added, so only those of the latest tasks open again."""
        self.state["heads"].pop(task, None)
        for by_task in (*self.state.get("subspaces", {}).values(), *self.state.get("needs", {}).values()):
            by_task.pop(task, None)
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
