"""STIL's and GPM's protection: steps that stay out of the bases of earlier tasks' inputs."""

from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.plan import Policy
from avalanche_ext.core.projection import ProjectedWeight
from avalanche_ext.core.slots import owner
from avalanche_ext.core.subspace import NullSpace, split_basis
from avalanche_ext.plugins.base import MethodPlugin, Strategy, warn_if_full
from avalanche_ext.plugins.bases import Bases

CORRECT_EVERY = 32


class OrthogonalSteps(MethodPlugin):
    """The subspaces of the tasks in `task.chosen` are left open: `opened[weight]` is their part of the bases."""

    def __init__(self, bases: Bases, open_similar: bool = False) -> None:
        super().__init__()
        self.bases, self.open_similar = bases, open_similar
        self.projected: dict[str, ProjectedWeight] = {}
        self.release()

    def release(self) -> None:
        for weight in self.projected.values():
            weight.release()
        self.projected = {}
        self.opened: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, bases = strategy.task, self.bases
        names = bases.weights(strategy) if task.continues else task.names(Policy.PROJECTED)
        for name in names if bases.state["tasks"] else ():
            if name not in bases.state["bases"]:  # a head of a type with no rule
                self._held[name] = task.slots[name].detach().clone()
                continue
            layer = owner(name)
            protected = bases.basis(name, without=task.similar.get(layer, ()) if self.open_similar else ())
            opened, closed = split_basis(protected, [bases.subspace(name, t) for t in task.chosen.get(layer, ())])
            if opened.numel():
                self.opened[name] = opened
            weight = task.slots.parameters[name]
            self.projected[name] = ProjectedWeight(weight, NullSpace(closed), task.slots.modules[layer])
        self._steps_leave_null_space = type(strategy.optimizer) is not torch.optim.SGD or any(
            group["weight_decay"] for group in strategy.optimizer.param_groups
        )
        closed_layers = {name: share for name, share in bases.fullness(strategy).items() if name not in self.opened}
        warn_if_full(strategy, closed_layers, "They no longer learn. Lower `energy`, or widen the model.")

    def before_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        for weight in self.projected.values():
            weight.armed = True

    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        for weight in self.projected.values():
            weight.project_gradient()

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._steps_leave_null_space and (strategy.clock.train_exp_iterations + 1) % CORRECT_EVERY == 0:
            self._correct(strategy)

    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._correct(strategy)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        self._correct(strategy)
        for weight in self.projected.values():
            weight.release()

    def _correct(self, strategy: Strategy) -> None:
        for weight in self.projected.values():
            weight.correct()
        strategy.task.slots.assign(self._held)
