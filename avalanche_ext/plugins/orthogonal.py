"""STIL's and GPM's protection: bases of earlier tasks' inputs, and steps that stay out of them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.core.projection import ProjectedWeight
from avalanche_ext.core.similarity import similarity_loss
from avalanche_ext.core.slots import owner
from avalanche_ext.core.subspace import InputGram, NullSpace, collect_grams, fullness, new_basis
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy, sample_batches, warn_if_full

CORRECT_EVERY = 32


class OrthogonalSteps(MethodPlugin):
    """`state["bases"][weight]` lists b_1, b_2, ..., one per experience, and `state["tasks"]` says whose each is."""

    def __init__(
        self, energy: float | Sequence[float], basis_samples: int, loss_weight: float = 0, open_similar: bool = False
    ) -> None:
        super().__init__()
        self.energy = [energy] if isinstance(energy, int | float) else list(energy)
        require(bool(self.energy) and all(0 < e <= 1 for e in self.energy), "energy", energy, "in (0, 1]")
        require(basis_samples > 0, "basis_samples", basis_samples, "positive")
        self.basis_samples, self.loss_weight, self.open_similar = basis_samples, loss_weight, open_similar
        self.state = {"bases": {}, "tasks": []}
        self.release()

    def release(self) -> None:
        for weight in getattr(self, "_projected", ()):
            weight.release()
        self._projected: list[ProjectedWeight] = []
        self._loss_terms: list[tuple[Tensor, Tensor, list[Tensor]]] = []
        self._loss: Tensor | None = None
        self._held: dict[str, Tensor] = {}

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task = strategy.task
        names = self._weights(strategy) if task.continues else task.names(Policy.PROJECTED)
        for name in names if self.state["tasks"] else ():
            if name not in self.state["bases"]:  # a head of a type with no rule
                self._held[name] = task.slots[name].detach().clone()
                continue
            parts = dict(enumerate(self.state["bases"][name]))
            similar = [i for i in parts if self.state["tasks"][i] in task.similar.get(owner(name), ())]
            closed = [part[..., :0] if self.open_similar and i in similar else part for i, part in parts.items()]
            weight, layer = task.slots.parameters[name], task.slots.modules[owner(name)]
            self._projected.append(ProjectedWeight(weight, NullSpace(torch.cat(closed, dim=-1)), layer))
            if self.loss_weight and (similar_bases := [parts[i] for i in similar if parts[i].numel()]):
                self._loss_terms.append((weight, self._basis(name), similar_bases))
        self._steps_leave_null_space = type(strategy.optimizer) is not torch.optim.SGD or any(
            group["weight_decay"] for group in strategy.optimizer.param_groups
        )
        warn_if_full(strategy, self.fullness(strategy), "They no longer learn. Lower `energy`, or widen the model.")

    def before_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        for weight in self._projected:
            weight.armed = True
        if self._loss_terms:
            # Eq. 9 reads only WB, and its gradient lies in B. While all of B is closed, it is a constant.
            if self._loss is None or self.open_similar:
                with torch.set_grad_enabled(self.open_similar):
                    self._loss = self.loss_weight * torch.stack([similarity_loss(*t) for t in self._loss_terms]).sum()
            strategy.loss += self._loss

    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        for weight in self._projected:
            weight.project_gradient()

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._steps_leave_null_space and (strategy.clock.train_exp_iterations + 1) % CORRECT_EVERY == 0:
            self._correct(strategy)

    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._correct(strategy)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        self._correct(strategy)
        self.release()
        names = self._weights(strategy)
        for name, gram in task_grams(strategy, names, self.basis_samples).items():
            energy = self.energy[min(names.index(name), len(self.energy) - 1)]
            known = self._basis(name) if name in self.state["bases"] else None
            self.state["bases"].setdefault(name, []).append(new_basis(gram, energy, known))
        self.state["tasks"].append(strategy.task_name())
        for parts in self.state["bases"].values():
            if len(parts) < len(self.state["tasks"]):  # This task never called the layer.
                parts.append(parts[0][..., :0].clone())

    def fullness(self, strategy: Strategy) -> dict[str, float]:
        projected = [name for name in self.state["bases"] if strategy.role_and_policy(name)[1] == Policy.PROJECTED]
        return {name: fullness(self._basis(name)) for name in projected}

    def _correct(self, strategy: Strategy) -> None:
        for weight in self._projected:
            weight.correct()
        strategy.task.slots.assign(self._held)

    def _basis(self, name: str) -> Tensor:
        return torch.cat(self.state["bases"][name], dim=-1)

    def _weights(self, strategy: Strategy) -> list[str]:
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
