"""STIL's and GPM's protection: steps that stay out of the bases of earlier tasks' inputs."""

import torch
from torch import Tensor

from avalanche_ext.core.projection import ProjectedWeight
from avalanche_ext.core.subspace import NullSpace, split_basis
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.parts.bases import Bases
from avalanche_ext.parts.detector import SimilarTasks
from avalanche_ext.parts.part import Part, RoomWarning
from avalanche_ext.parts.task import CurrentTask

CORRECT_EVERY, CORRECT_FREE_EVERY = 32, 16


class OrthogonalSteps(Part):
    """The subspaces of the tasks that `detector` chose are left open: `opened[weight]` is their part of the bases."""

    roles, treatment = (Role.LAYER,), "projected"
    moves_finished_tasks = True

    def __init__(self, bases: Bases, detector: SimilarTasks | None = None, open_similar: bool = False) -> None:
        self.bases, self.detector, self.open_similar = bases, detector, open_similar
        self.projected: dict[str, ProjectedWeight] = {}
        self._room = RoomWarning("They no longer learn. Lower `energy`, or widen the model.")

    def release(self) -> None:
        for weight in self.projected.values():
            weight.release()
        self.projected = {}
        self.opened: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}

    def begin(self, task: CurrentTask) -> None:
        bases, found = self.bases, self.detector
        names = bases.weights(task) if task.unlabelled else task.names(Role.LAYER)
        # Adam would size its steps by the directions that are then removed.
        is_sgd = type(task.optimizer) is torch.optim.SGD
        for name in names if bases.state["tasks"] else ():
            if name not in bases.state["bases"]:  # a head of a type with no rule
                self._held[name] = task.tensors[name].detach().clone()
                continue
            layer = owner(name)
            protected = bases.basis(name, without=found.similar.get(layer, ()) if found and self.open_similar else ())
            chosen = found.chosen.get(layer, ()) if found else ()
            opened, closed = split_basis(protected, [bases.subspace(name, other) for other in chosen])
            if opened.numel():
                self.opened[name] = opened
            weight, module = task.tensors.parameters[name], task.tensors.modules[layer]
            self.projected[name] = ProjectedWeight(weight, NullSpace(closed, is_transposed(module)), module, is_sgd)
        self._steps_leave_null_space = not is_sgd or any(group["weight_decay"] for group in task.optimizer.param_groups)
        self._room.check(
            task.label, {n: share for n, share in bases.fullness(task.store).items() if n not in self.opened}
        )

    def shape_loss(self, task: CurrentTask) -> None:
        for weight in self.projected.values():
            weight.armed = True

    def constrain_gradient(self, task: CurrentTask) -> None:
        for weight in self.projected.values():
            weight.project_gradient()

    def constrain_step(self, task: CurrentTask) -> None:
        if self._steps_leave_null_space and (task.step + 1) % CORRECT_EVERY == 0:
            self._correct(task)
        elif (task.step + 1) % CORRECT_FREE_EVERY == 0:
            for weight in self.projected.values():
                if weight.steps_freely:
                    weight.correct()

    def after_epoch(self, task: CurrentTask) -> None:
        self._correct(task)

    def finish(self, task: CurrentTask) -> None:
        self._correct(task)
        for weight in self.projected.values():
            weight.release()

    def encode(self, task: CurrentTask) -> None:
        for name in task.names(Role.LAYER):
            task.keep_shared(name, task.tensors[name])

    def _correct(self, task: CurrentTask) -> None:
        for weight in self.projected.values():
            weight.correct()
        task.tensors.assign(self._held)
