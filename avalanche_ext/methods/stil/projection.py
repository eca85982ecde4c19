"""Eq. 6 and 7: steps that stay out of the bases B of earlier tasks' inputs. GPM and its successors use them too.

    gradient ← gradient - gradient B Bᵀ     (Eq. 6)
    W ← W - η gradient                      (Eq. 7, by the user's optimizer)

So the shared W B Bᵀ never changes, and neither does the layer's output for an input that lies in B. A task may move in
a part of B while it trains. That movement is taken out of the shared weight when the task ends, and stored with it.
"""

import torch
from torch import Tensor

from avalanche_ext.core import rounding
from avalanche_ext.core.batched import equal_names
from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.part import Part, RoomWarning
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.stil.bases import Bases, blank_adapters
from avalanche_ext.methods.stil.constraint import Constraint, ProjectedWeight, as_rows
from avalanche_ext.store.encodings import Sum, rounded

BITS_PER_WEIGHT = 4
# Beside imitation, closing more of the directions learnt less on validation data, and kept no more. So did closing any
# in a LoRA adapter, which starts outside them.
CLOSED_UNDER_IMITATION = 0.05


class OrthogonalSteps(Part):
    """Holds every step of every layer to its `constraint`, under any optimizer, and stores the shared weights and the
    task's corrections. From `begin` on, `starts` has the first values of the weights that it constrains.
    """

    roles, treatment = (Role.LAYER,), "projected"
    takes_thawed_tensors = True
    moves_finished_tasks = True  # B holds only the share ε of their inputs.

    def __init__(self, bases: Bases) -> None:
        self.bases = bases
        self.projected: dict[str, ProjectedWeight] = {}
        self._room = RoomWarning("They no longer learn. Lower `energy`, or widen the model.")

    def constraint(self, task: CurrentTask, name: str) -> Constraint:
        """Override this to say how a layer's weight may move. It is asked at the task's first step."""
        return Constraint(closed=self.bases.basis(name))

    def rows(self, task: CurrentTask, name: str, tensor: Tensor) -> Tensor:
        """A tensor of that weight's shape, as (groups, outputs, inputs)."""
        return as_rows(tensor, self.bases.state["bases"][name][0], is_transposed(task.tensors.modules[owner(name)]))

    def begin(self, task: CurrentTask) -> None:
        if task.returning and not task.protects:
            self._turn_blank_adapters(task)
        for name in task.matrices(Role.LAYER, *[Role.HEAD] * task.returning) if self.bases.state["tasks"] else ():
            # A head of an unregistered type has no bases, and so must not move at all.
            has_bases = self.bases.protecting(name, task.label) is not None
            (self.starts if has_bases else self._frozen)[name] = _kept(task, name, task.tensors[name].detach())
        self._is_sgd = is_sgd = type(task.optimizer) is torch.optim.SGD
        self._steps_leave_null_space = not is_sgd or any(group["weight_decay"] for group in task.optimizer.param_groups)

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return None

    def before_backward(self, task: CurrentTask) -> None:
        """Sets up the projection. The task's first step does that for all."""
        if self.starts and not self.projected:
            self.projected = {name: self._projected(task, name) for name in self.starts}
            constraints = {name: weight.constraint for name, weight in self.projected.items()}
            closed = {name for name, each in constraints.items() if each.own is None and each.damped is None}
            closed = set() if task.imitates or task.protects else closed
            self._room.check(
                task.label, {n: share for n, share in self.bases.fullness(task.store).items() if n in closed}
            )
        for weight in self.projected.values():
            weight.before_backward()

    def constrain_gradient(self, task: CurrentTask) -> None:
        for weight in self.projected.values():
            weight.project_gradient()

    def before_update(self, task: CurrentTask) -> None:
        for weight, _ in self._damped(task):
            weight.before_update()

    def constrain_step(self, task: CurrentTask) -> None:
        for weight, rate in self._damped(task):
            weight.damp_step(task.optimizer, rate)
        for weight in self.projected.values() if self._steps_leave_null_space else ():
            if not weight.damps_steps:
                weight.project_distance()
        if self._frozen:
            task.tensors.assign(self._frozen)

    def after_epoch(self, task: CurrentTask) -> None:
        self._project_distances(task)

    def finish(self, task: CurrentTask) -> None:
        if not task.step:  # Weights that were loaded had no backward pass.
            self.before_backward(task)
        self._project_distances(task)
        for weight in self.projected.values():
            weight.release()

    def encode(self, task: CurrentTask) -> None:
        """A correction is rounded, and added to the one that the task started with."""
        new = {
            name: weight.correction() for name, weight in self.projected.items() if weight.constraint.own is not None
        }
        budget = sum(32 + part.numel() * BITS_PER_WEIGHT // 8 for part in new.values())
        packed = rounding.pack_within(new, rounding.choose_steps(new, budget), budget)
        for name in task.names(Role.LAYER):
            weight, inherited = task.tensors[name].detach(), task.inherited(name)
            own = inherited.own if isinstance(inherited, Sum) else None
            shared = weight - new.get(name, 0) - (0 if own is None else task.store.value(own))
            shared = _kept(task, name, shared) if task.protects else shared
            task.draft.keep_shared(
                name, shared, rounded(own, weight, packed[name], task.label) if packed.get(name) else own
            )
        self.release()  # Finding the new bases needs the memory.

    def release(self) -> None:
        for weight in self.projected.values():
            weight.release()
        self.projected = {}
        self.starts: Values = {}
        self._frozen: Values = {}

    def _turn_blank_adapters(self, task: CurrentTask) -> None:
        """A new LoRA adapter adds B A x, with B at zero. So A can leave the old inputs' directions at no cost, and then
        whatever B learns is lost on them.
        """
        for a in blank_adapters(task).values():
            if (basis := self.bases.protecting(a, task.label)) is not None:
                task.tensors.assign({a: NullSpace(basis).project(task.tensors[a].detach())})

    def _projected(self, task: CurrentTask, name: str) -> ProjectedWeight:
        of_head = self.bases.protecting(name, task.label) if task.role(name) == Role.HEAD else None
        constraint = self.constraint(task, name) if of_head is None else Constraint(closed=of_head)
        if task.imitates:
            share = 0 if ".lora_" in name else CLOSED_UNDER_IMITATION
            constraint = Constraint(closed=self.bases.strongest(name, task.label, share))
        if constraint.damped is None:
            # With all of B closed, little of the gradient is left, and Adam would scale that up to a whole step along
            # the old inputs' unprotected rest. So there it sees the whole gradient, and its step is projected.
            by_gradient = self._is_sgd or constraint.own is not None
        else:
            by_gradient = not self._steps_leave_null_space
        layer = task.tensors.modules[owner(name)]
        return ProjectedWeight(task.tensors.parameters[name], self.starts[name], constraint, layer, by_gradient)

    def _project_distances(self, task: CurrentTask) -> None:
        for weight in self.projected.values():
            weight.project_distance()
        task.tensors.assign(self._frozen)

    def _damped(self, task: CurrentTask) -> list[tuple[ProjectedWeight, float]]:
        """The weights whose steps are damped, and that the optimizer now in turn moves, each with its rate."""
        if not (damped := [weight for weight in self.projected.values() if weight.damps_steps]):
            return []
        rates = {id(p): float(group["lr"]) for group in task.optimizer.param_groups for p in group["params"]}
        return [(weight, rates[id(weight.weight)]) for weight in damped if id(weight.weight) in rates]


def _kept(task: CurrentTask, name: str, value: Tensor) -> Tensor:
    """A copy of `value` or, to save a large model's memory, the stored weight if that is the same."""
    stored = task.store.shared.get(name, task.initial.get(name))
    if stored is not None and stored.stride() == value.stride() and equal_names({name: value}, {name: stored}):
        return stored
    return value.clone()
