"""The second term of STIL's Eq. 9."""

import torch
from torch import Tensor

from avalanche_ext.core.similarity import similarity_loss
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.parts.detector import SimilarTasks
from avalanche_ext.parts.orthogonal import OrthogonalSteps
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask

# The term costs many training steps, and its gradient turns slowly.
REFRESH_EVERY = 32


class SimilarityLoss(Part):
    """It reads only WB, so its gradient lies in B, and it moves a weight only where part of B is open."""

    def __init__(self, steps: OrthogonalSteps, detector: SimilarTasks, weight: float) -> None:
        self.steps, self.detector, self.weight = steps, detector, weight

    def release(self) -> None:
        self._terms: dict[str, tuple[Tensor, list[Tensor]]] = {}
        self._gradients: dict[str, Tensor] = {}

    def begin(self, task: CurrentTask) -> None:
        found, bases = self.detector, self.steps.bases
        for name in self.steps.projected:
            # Algorithm 3 trains on the plain loss where no task is similar (lines 8 to 11).
            if not (similar := found.similar.get(owner(name))):
                continue
            basis = bases.basis(name)
            if found.chosen:
                others = [other for other in found.chosen[owner(name)] if other in similar]
                parts = [basis @ (basis.mT @ bases.subspace(name, other)) for other in others]
            else:
                parts = [bases.added_by(name, other) for other in sorted(similar)]
            if parts := [part for part in parts if part.numel()]:
                self._terms[name] = (basis, parts)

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

    def _refresh(self) -> None:
        values = []
        for name, (basis, parts) in self._terms.items():
            projected = self.steps.projected[name]
            weight = projected.weight.detach().requires_grad_(name in self.steps.opened or self.steps.open_similar)
            values.append(self.weight * similarity_loss(projected.null_space.oriented(weight), basis, parts))
            if weight.requires_grad:
                self._gradients[name] = projected.null_space.project(torch.autograd.grad(values[-1], weight)[0])
        self._value = torch.stack(values).sum().detach()
