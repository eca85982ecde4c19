"""How a task gains from similar ones: it starts from their weights, is turned towards their subspaces by Eq. 9, and
keeps what it learns inside those subspaces as a residual of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_ext.core.devices import precise
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.stil.bases import Bases
from avalanche_ext.methods.stil.constraint import Constraint, as_rows
from avalanche_ext.methods.stil.detector import SimilarTasks
from avalanche_ext.methods.stil.projection import OrthogonalSteps

# Eq. 9's term costs as much as many training steps, and its gradient turns slowly.
REFRESH_EVERY = 32
# A direction opens if its squared cosines with the nearest tasks' subspaces sum to more than this.
MIN_OVERLAP = 0.01


class StartFromSimilarTasks(Part):
    """A task starts from a similar task's head and, where tasks have residuals, from that task's residuals."""

    def __init__(self, detector: SimilarTasks, head: bool) -> None:
        self.detector, self.head = detector, head

    def choose_start(self, task: CurrentTask) -> None:
        found, heads = self.detector, task.names(Role.HEAD)
        if task.returning:
            return
        # The latest similar task has inherited from the earlier ones, so its residual holds the most.
        order = task.earlier[::-1] if found.chosen else found.similar_anywhere
        wanted = dict.fromkeys(heads if self.head else (), found.similar_anywhere)
        for name in task.trained - set(heads) if found.chosen else ():
            wanted[name] = found.similar.get(owner(name), [])
        for name, similar in wanted.items():
            if donors := [other for other in order if other in similar and other in task.store]:
                task.inherit(donors[0], [name])


def similarity_loss(weight: Tensor, basis: Tensor, subspaces: Sequence[Tensor]) -> Tensor:
    """The second term of Eq. 9 at one layer: the mean over similar tasks j of -log((1 + cos) / 2).

    cos is the mean cosine between the rows of W B Bᵀ and of W S_j S_jᵀ. Each subspace S_j lies in B, so a row's
    cosine is ‖w S_j‖ / ‖w B‖. It is given in B's coordinates, as BᵀS_j, which is smaller.
    """
    rows = as_rows(weight, basis) @ basis
    whole = rows.norm(dim=-1).clamp(min=1e-12)
    cosines = torch.stack([((rows @ part).norm(dim=-1) / whole).mean() for part in subspaces])
    return -((1 + cosines) / 2).log().mean()


class SimilarityLoss(Part):
    """Adds Eq. 9's term. It reads only W B, so its gradient lies in B, and moves a weight only where B is open."""

    def __init__(self, steps: "StepsNearSimilarTasks", detector: SimilarTasks, weight: float) -> None:
        self.steps, self.detector, self.weight = steps, detector, weight

    def release(self) -> None:
        self._terms: dict[str, list[Tensor]] = {}
        self._gradients: dict[str, Tensor] = {}

    def begin(self, task: CurrentTask) -> None:
        found, bases = self.detector, self.steps.bases
        for name in self.steps.starts:
            # Algorithm 3 trains on the plain loss where no task is similar (lines 8 to 11).
            if not (similar := found.similar.get(owner(name))):
                continue
            basis = bases.basis(name)
            if found.chosen:
                others = [other for other in found.chosen[owner(name)] if other in similar]
                parts = [basis.mT @ bases.subspace(name, other) for other in others]
            else:
                parts = [basis.mT @ bases.added_by(name, other) for other in sorted(similar)]
            if parts := [part for part in parts if part.numel()]:
                self._terms[name] = parts

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return None

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        if not self._terms:
            return None
        if task.step == 0 or self.steps.open_similar or (self._gradients and task.step % REFRESH_EVERY == 0):
            self._refresh()
        return self._value

    def constrain_gradient(self, task: CurrentTask) -> None:
        for name, gradient in self._gradients.items():
            if (total := self.steps.projected[name].weight.grad) is not None:
                total += gradient

    def finish(self, task: CurrentTask) -> None:
        self.release()

    def _refresh(self) -> None:
        values = []
        for name, parts in self._terms.items():
            projected, basis = self.steps.projected[name], self.steps.bases.basis(name)
            weight = projected.weight.detach().requires_grad_(
                projected.constraint.own is not None or self.steps.open_similar
            )
            values.append(self.weight * similarity_loss(projected.null_space.oriented(weight), basis, parts))
            if weight.requires_grad:
                self._gradients[name] = projected.null_space.project(torch.autograd.grad(values[-1], weight)[0])
        self._value = torch.stack(values).sum().detach()


def split_basis(basis: Tensor, subspaces: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Orthonormal bases of the part of `basis` that `subspaces` reach, and of the rest."""
    if not subspaces or not basis.shape[-1]:
        return basis[..., :0], basis
    reach = precise(basis).mT @ precise(torch.cat(list(subspaces), dim=-1))
    overlaps, vectors = torch.linalg.eigh(reach @ reach.mT)
    vectors, reached = precise(basis) @ vectors, overlaps > MIN_OVERLAP
    counts = reached.sum(-1).tolist()  # for each group
    inside = (vectors * reached[:, None])[..., basis.shape[-1] - max(counts) :]
    rest = (vectors * ~reached[:, None])[..., : basis.shape[-1] - min(counts)]
    return inside.to(basis.dtype).to(basis.device), rest.to(basis.dtype).to(basis.device)


class StepsNearSimilarTasks(OrthogonalSteps):
    """The task may move in the subspaces of the tasks that `detector` chose, and keeps that residual to itself.

    With `open_similar`, the bases that similar tasks added are not protected at all, so movement there reaches the
    shared weight.
    """

    def __init__(self, bases: Bases, detector: SimilarTasks, open_similar: bool) -> None:
        super().__init__(bases)
        self.detector, self.open_similar = detector, open_similar

    def constraint(self, task: CurrentTask, name: str) -> Constraint:
        unprotected = self.detector.similar.get(owner(name), ()) if self.open_similar else ()
        subspaces = [self.bases.subspace(name, other) for other in self.detector.chosen.get(owner(name), ())]
        opened, closed = split_basis(self.bases.basis(name, without=unprotected), subspaces)
        return Constraint(closed, own=opened)
