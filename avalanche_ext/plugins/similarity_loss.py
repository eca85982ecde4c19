"""The second term of STIL's Eq. 9."""

from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.similarity import similarity_loss
from avalanche_ext.core.slots import owner
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy
from avalanche_ext.plugins.orthogonal import OrthogonalSteps

# The term costs many training steps, and its gradient turns slowly.
REFRESH_EVERY = 32


class SimilarityLoss(MethodPlugin):
    """It reads only WB, so its gradient lies in B, and it moves a weight only where part of B is open."""

    def __init__(self, steps: OrthogonalSteps, weight: float) -> None:
        super().__init__()
        require(weight >= 0, "similarity_loss", weight, "at least 0")
        self.steps, self.weight = steps, weight
        self.release()

    def release(self) -> None:
        self._terms: dict[str, tuple[Tensor, list[Tensor]]] = {}
        self._gradients: dict[str, Tensor] = {}

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, bases = strategy.task, self.steps.bases
        for name in self.steps.projected if self.weight else ():
            basis = bases.basis(name)
            if task.chosen:
                others = [other for other in task.chosen.get(owner(name), ()) if other != task.label]
                parts = [basis @ (basis.mT @ bases.subspace(name, other)) for other in others]
            else:
                parts = [bases.added_by(name, other) for other in sorted(task.similar.get(owner(name), ()))]
            if parts := [part for part in parts if part.numel()]:
                self._terms[name] = (basis, parts)

    def before_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._terms:
            step = strategy.clock.train_exp_iterations
            if step == 0 or self.steps.open_similar or (self._gradients and step % REFRESH_EVERY == 0):
                self._refresh()
            strategy.loss += self._value

    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        for name, gradient in self._gradients.items():
            if (total := self.steps.projected[name].weight.grad) is not None:
                total += gradient

    def _refresh(self) -> None:
        values = []
        for name, (basis, parts) in self._terms.items():
            projected = self.steps.projected[name]
            weight = projected.weight.detach().requires_grad_(name in self.steps.opened or self.steps.open_similar)
            values.append(self.weight * similarity_loss(weight, basis, parts))
            if weight.requires_grad:
                self._gradients[name] = projected.null_space.project(torch.autograd.grad(values[-1], weight)[0])
        self._value = torch.stack(values).sum().detach()
