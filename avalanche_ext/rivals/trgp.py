"""TRGP: Lin, Yang, Fan and Zhang, "Trust Region Gradient Projection for Continual Learning", ICLR 2022
(LYang-666/TRGP).

It is GPM, but at each layer a task picks the old tasks whose subspaces B_j hold most of its first gradient, and learns
a matrix Q_j for each. It predicts with W + Σ_j W B_j (Q_j - I) B_jᵀ. We depart from the paper as gpm.py says, and in
this:

- The live weight is that whole sum. A task stores what its Q_j add, rounded to 4 bits a weight, and then needs neither
  them nor any basis to predict.
- The paper uses SGD. Under any other optimizer, the Q_j learn by Adam at that optimizer's rate.
- Each task has its own head, also where the paper scales a shared one. A task that is trained further picks no others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_ext import GPM
from avalanche_ext.parts import Bases, Constraint, Count, CurrentTask, InputGram, OrthogonalSteps, Part, ShareOrZero
from avalanche_ext.plugins import GPMArguments, GPMPlugin

GRADIENT_SAMPLES = 300


class TaskSubspaces(Bases):
    """A task's subspace is made of the old directions and the new ones that hold the most of its inputs."""

    def grow(self, inputs: InputGram, known: Tensor, unprotected: Tensor) -> tuple[Tensor, Tensor | None]:
        new = inputs.basis(torch.zeros_like(unprotected), outside=known)
        energies, order = inputs.energy_along(torch.cat([known, new], dim=-1)).sort(-1)
        is_needed = torch.zeros_like(order, dtype=torch.bool).scatter_(-1, order, energies.cumsum(-1) > unprotected)
        of_known, of_new = is_needed.split([known.shape[-1], new.shape[-1]], dim=-1)
        added = (new * of_new[:, None])[..., of_new.any(0)]
        return added, torch.cat([of_known, of_new[:, of_new.any(0)]], dim=-1).float()


class ScaledWeight(Constraint):
    """Learns one weight's Q_j. It works in the coordinates of U, the directions that any of the `subspaces` has."""

    def __init__(self, bases: Bases, name: str, weight: Tensor, subspaces: list[Tensor]) -> None:
        used = torch.stack(subspaces).any(0)
        self.directions = bases.basis(name, where=used)
        super().__init__(closed=bases.basis(name, where=~used), damped=self.directions, own=self.directions)
        columns = torch.stack(subspaces)[..., used.any(0)]
        self.columns = columns.float()
        self.blocks = (columns[..., None] & columns[..., None, :]).float()
        self.scalings = torch.zeros_like(self.blocks)  # Each holds its Q_j - I in its own block.
        self.shared = self.effective = weight @ self.directions  # W U, without the Q_j and with them
        self.optimizer: torch.optim.Optimizer | None = None

    def extra_step(self, gradient: Tensor, optimizer: torch.optim.Optimizer, rate: float) -> Tensor:
        learnt = self.with_gradients(gradient)
        if self.optimizer is None and isinstance(optimizer, torch.optim.SGD):
            options = {key: optimizer.defaults[key] for key in ("momentum", "dampening", "nesterov")}
            self.optimizer = torch.optim.SGD(learnt, **options)
        self.optimizer = self.optimizer or torch.optim.Adam(learnt, fused=True)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        before, self.effective = self.effective, self.shared.baddbmm(self.shared, self.scalings.sum(0))
        return self.effective - before

    def extra_factors(self, deltas: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Under SGD, Q_j moves the weight as the gradient (W B_j)(W B_j)ᵀ δᵀx B_j B_jᵀ would, so it need not exist."""
        (shared,) = self.shared
        return (deltas @ shared * self.columns).flatten(0, 1) @ shared.T, (inputs * self.columns).flatten(0, 1)

    def with_gradients(self, gradient: Tensor) -> list[Tensor]:
        """The tensors that learn, given the gradient of the effective weight in U's coordinates."""
        self.scalings.grad = torch.mul(self.blocks, self.shared.mT @ gradient, out=self.scalings.grad)
        return [self.scalings]


class TrustRegion(OrthogonalSteps):
    def __init__(self, bases: Bases, settings: "TRGPPlugin") -> None:
        super().__init__(bases)
        self.min_projection, self.top_k = settings.min_projection, settings.top_k

    def release(self) -> None:
        super().release()
        self.region: dict[str, dict[int, Tensor]] = {}  # by weight and chosen task, which directions are that task's

    def begin(self, task: CurrentTask) -> None:
        super().begin(task)
        if task.earlier and not task.returning:
            for name, gradient in task.gradients(self.starts, GRADIENT_SAMPLES).items():
                self.choose(name, self.rows(task, name, gradient))

    def choose(self, name: str, gradient: Tensor) -> None:
        along = (gradient @ self.bases.basis(name)).square().sum(1)
        subspaces = {other: needs > 0 for other, needs in self.bases.needs(name).items()}
        norms = {other: float(along[own].sum().sqrt()) for other, own in subspaces.items()}
        nearest = sorted(norms, key=norms.__getitem__)[-self.top_k :]
        least = self.min_projection * float(gradient.norm())
        self.region[name] = {other: subspaces[other] for other in nearest if norms[other] > least}

    def constraint(self, task: CurrentTask, name: str) -> Constraint:
        if not self.region.get(name):
            return super().constraint(task, name)
        return ScaledWeight(self.bases, name, self.rows(task, name, self.starts[name]), [*self.region[name].values()])


@dataclass(kw_only=True, eq=False, repr=False)
class TRGPArguments(GPMArguments):
    min_projection: ShareOrZero = 0.5
    top_k: Count = 2


@dataclass(kw_only=True, eq=False)
class TRGPPlugin(TRGPArguments, GPMPlugin):
    """TRGP as a plugin for Avalanche's own strategies. `TRGP` describes the arguments."""

    paper, needs_task_labels = "gpm-paper", True
    search = GPMPlugin.search | {"min_projection": "0.1..0.7"}

    def projection(self) -> list[Part]:
        return [bases := TaskSubspaces(self), TrustRegion(bases, self)]


@dataclass(kw_only=True, eq=False, repr=False)
class TRGP(TRGPArguments, GPM):
    """Trust Region Gradient Projection (Lin et al., 2022): GPM, and a task rescales related tasks' weights for itself.

    :param min_projection: An old task is related at a layer if its subspace holds over this share of the norm of the
        new task's gradient (ε).
    :param top_k: At each layer, a task uses at most this many related tasks.
    """

    plugin_type = TRGPPlugin
