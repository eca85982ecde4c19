"""CUBER: Lin, Yang, Fan and Zhang, "Beyond Not-Forgetting: Continual Learning with Backward Knowledge Transfer",
NeurIPS 2022.

It is TRGP. Where a chosen task's last gradient also agrees with the new task's first, that task's subspace B_j opens,
under the penalty λ ‖(W - W_before) B_j‖, so that the old task can gain too.

We found no code, and had only descriptions of the paper. Beside trgp.py's departures, these points are our reading:

- An open subspace keeps its Q_j, and a direction stays closed if any task that is not opened has it too.
- The tasks are chosen once, before the first step. The defaults of `min_correlation` and `penalty` are ours.
- A finished task's gradient is kept in 8 bits. What its own Q_j add stays as it was when its subspaces move.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from avalanche_ext.parts import Amount, Bases, Constraint, CurrentTask, Part, Role, ShareOrZero
from avalanche_ext.rivals.trgp import (
    GRADIENT_SAMPLES,
    TRGP,
    ScaledWeight,
    TaskSubspaces,
    TRGPArguments,
    TRGPPlugin,
    TrustRegion,
)


class OpenedWeight(ScaledWeight):
    """W U learns too, in the directions that only the `opened` tasks have."""

    extra_factors = None  # type: ignore[assignment]

    def __init__(
        self, bases: Bases, name: str, weight: Tensor, region: dict[int, Tensor], opened: list[int], penalty: float
    ) -> None:
        super().__init__(bases, name, weight, list(region.values()))
        used, needs = torch.stack(list(region.values())).any(0), bases.needs(name)
        closed = torch.stack([~used, *(own > 0 for other, own in needs.items() if other not in opened)]).any(0)
        self.open = torch.stack([region[other] & ~closed for other in opened])[:, :, None, used.any(0)].float()
        self.before, self.shared, self.penalty = self.shared, self.shared.clone(), penalty

    def with_gradients(self, gradient: Tensor) -> list[Tensor]:
        moved = self.open * (self.shared - self.before)
        of_penalty = self.penalty * normalize(moved.flatten(1)).view_as(moved).sum(0)
        self.shared.grad = self.open.amax(0) * gradient.baddbmm(gradient, self.scalings.sum(0).mT) + of_penalty
        return [*super().with_gradients(gradient), self.shared]

    def own_part(self, change: Tensor) -> Tensor:
        """What has moved in the open directions goes to all tasks."""
        return super().own_part(change) - (self.shared - self.before) @ self.directions.mT


class BackwardRegion(TrustRegion):
    """`state["gradients"][task][weight]` is the direction of a finished task's gradient at its final weights."""

    def __init__(self, bases: Bases, settings: "CUBERPlugin") -> None:
        super().__init__(bases, settings)
        self.min_correlation, self.penalty = settings.min_correlation, settings.penalty
        self.state = {"gradients": {}}

    def release(self) -> None:
        super().release()
        self.correlated: dict[str, list[int]] = {}

    def choose(self, name: str, gradient: Tensor) -> None:
        super().choose(name, gradient)
        kept = {other: self.state["gradients"][other].get(name) for other in self.region[name]}
        self.correlated[name] = [
            other
            for other, theirs in kept.items()
            if theirs is not None and cosine_similarity(gradient.flatten(), theirs.float(), 0) > self.min_correlation
        ]

    def constraint(self, task: CurrentTask, name: str) -> Constraint:
        if not self.correlated.get(name):
            return super().constraint(task, name)
        weight = self.rows(task, name, self.starts[name])
        return OpenedWeight(self.bases, name, weight, self.region[name], self.correlated[name], self.penalty)

    def after_storing(self, task: CurrentTask) -> None:
        kept = self.state["gradients"][task.label] = {}
        for name, gradient in task.gradients([] if task.protects else task.names(Role.LAYER), GRADIENT_SAMPLES).items():
            scaled = normalize(self.rows(task, name, gradient).flatten(), p=torch.inf, dim=0, eps=1e-30)
            kept[name] = (127 * scaled).round().to(torch.int8)

    def forget(self, task: int) -> None:
        self.state["gradients"].pop(task, None)


@dataclass(kw_only=True, eq=False, repr=False)
class CUBERArguments(TRGPArguments):
    min_correlation: ShareOrZero = 0.0
    penalty: Amount = 1.0


@dataclass(kw_only=True, eq=False)
class CUBERPlugin(CUBERArguments, TRGPPlugin):
    """CUBER as a plugin for Avalanche's own strategies. `CUBER` describes the arguments."""

    search = TRGPPlugin.search | {"penalty": "0.1..10.0"}
    departures = {"min_correlation": [1]}

    def projection(self) -> list[Part]:
        return [bases := TaskSubspaces(self), BackwardRegion(bases, self)]


@dataclass(kw_only=True, eq=False, repr=False)
class CUBER(CUBERArguments, TRGP):
    """CUBER (Lin et al., 2022): TRGP, and a task may change the weights of related tasks whose gradients agree.

    :param min_correlation: A related task's subspace opens if the cosine of the two tasks' gradients is above this.
    :param penalty: The weight of the norm of the change in an open subspace (λ). More changes old tasks less.
    """

    plugin_type = CUBERPlugin
