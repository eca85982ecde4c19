"""How one weight may move during one task, and how its steps are held to that."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from avalanche_ext.core.null_space import NullSpace, multiplier
from avalanche_ext.errors import require
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.methods.stil.fast_projection import ProjectedInputs, inputs_are_cheaper


class Constraint:
    """Bases have the shape (groups, inputs, k), and a weight or a gradient (groups, outputs, inputs). `groups` is 1
    except in grouped convolutions.

    :param closed: A basis along which the weight never moves.
    :param damped: Further directions, along which the optimizer's steps lose the share `damping`.
    :param damping: One share for all of those, or one for each, as (groups, k).
    :param own: Directions outside `closed`. What moves along them is this task's correction, which no other task reads.

    `extra_factors` is for speed alone. Under SGD, `extra_step` may amount to a gradient that is linear in δᵀx. A
    subclass can then return its two factors from δ and x, with x and the second factor in the coordinates of `damped`.
    """

    extra_factors: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None

    def __init__(
        self, closed: Tensor, damped: Tensor | None = None, damping: Tensor | float = 1, own: Tensor | None = None
    ) -> None:
        shares = torch.as_tensor(damping)
        require(damped is None or bool(((shares >= 0) & (shares <= 1)).all()), "damping", damping, "from 0 to 1")
        self.closed, self.damping = closed, damping
        self.damped, self.own = (basis if basis is not None and basis.numel() else None for basis in (damped, own))

    def extra_step(self, gradient: Tensor, optimizer: torch.optim.Optimizer, rate: float) -> Tensor | None:
        """Override this to add a step of your own after each of the optimizer's. The gradient and your step are in the
        coordinates of `damped`, as (groups, outputs, k).
        """
        return None

    @property
    def has_extra_step(self) -> bool:
        return type(self).extra_step is not Constraint.extra_step

    def own_part(self, change: Tensor) -> Tensor:
        """The task's correction, from all that the weight has moved during the task."""
        assert self.own is not None
        return change @ self.own @ self.own.mT


def as_rows(weight: Tensor, basis: Tensor, transposed: bool = False) -> Tensor:
    """A tensor of the weight's shape, as (groups, outputs, inputs)."""
    return (weight.T if transposed else weight).reshape(len(basis), -1, basis.shape[1]).to(basis.dtype)


class ProjectedWeight:
    """With `by_gradient` the gradient is constrained, and otherwise the step that the optimizer made of it."""

    def __init__(
        self, weight: nn.Parameter, start: Tensor, constraint: Constraint, layer: nn.Module, by_gradient: bool
    ) -> None:
        self.weight, self.start, self.constraint = weight, start, constraint
        self.null_space = self._for_steps = NullSpace(constraint.closed, is_transposed(layer))
        if constraint.damped is not None:
            self._for_steps = NullSpace(constraint.closed, is_transposed(layer), constraint.damped, constraint.damping)
        is_cheaper = inputs_are_cheaper(layer, self._for_steps)
        self._has_extra_step = constraint.damped is not None and constraint.has_extra_step
        self.by_gradient = by_gradient and (not self._has_extra_step or (is_cheaper and bool(constraint.extra_factors)))
        self.inputs = ProjectedInputs(layer, self.factors) if self.by_gradient and is_cheaper else None
        self.damps_steps = constraint.damped is not None and not self.by_gradient
        self._before_step = start.clone() if self.damps_steps else start
        if constraint.damped is not None and self._has_extra_step:
            self._into_damped, self._from_damped = multiplier(constraint.damped), multiplier(constraint.damped.mT)

    def before_backward(self) -> None:
        if self.inputs is not None:
            self.inputs.project_next_backward()

    def project_gradient(self) -> None:
        """Eq. 6."""
        is_done = self.inputs is not None and self.inputs.were_projected()
        if self.by_gradient and not is_done and (gradient := self.weight.grad) is not None:
            if self._has_extra_step:
                deltas, inputs = self.factors(torch.eye(len(gradient)).to(gradient), gradient)
                gradient.copy_(deltas.T @ inputs)
            else:
                gradient.copy_(self._for_steps.project(gradient))

    def factors(self, deltas: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """A dense layer's gradient is δᵀx. These are the two factors of the constrained one."""
        projected = self._for_steps.project(inputs)
        if not (self._has_extra_step and self.constraint.extra_factors):
            return deltas, projected
        dtype = self.constraint.closed.dtype
        left, right = self.constraint.extra_factors(deltas.to(dtype), self._into_damped(inputs.to(dtype)))
        return torch.cat([deltas, left.to(deltas.dtype)]), torch.cat([projected, self._from_damped(right).to(inputs)])

    def before_update(self) -> None:
        self._before_step.copy_(self.weight.detach())

    def damp_step(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        step = self._for_steps.project(self.weight.sub_(self._before_step))
        if self._has_extra_step and (gradient := self.weight.grad) is not None:
            # A user's own loss scaling overflows now and then.
            along = self._into_damped(self._as_rows(gradient)).nan_to_num_(0, 0, 0)
            if (extra := self.constraint.extra_step(along, optimizer, rate)) is not None:
                step += self._as_weight(self._from_damped(extra))
        torch.add(self._before_step, step, out=self.weight)

    @torch.no_grad()
    def project_distance(self) -> None:
        """Projects the sum of the task's steps, since Adam, weight decay and penalties leave the null space."""
        torch.add(self.start, self.null_space.project(self.weight - self.start), out=self.weight)

    def correction(self) -> Tensor:
        change = self._as_rows(self.weight.detach() - self.start)
        return self._as_weight(self.constraint.own_part(change)).contiguous()

    def release(self) -> None:
        if self.inputs is not None:
            self.inputs.release()

    def _as_rows(self, tensor: Tensor) -> Tensor:
        return as_rows(tensor, self.constraint.closed, self.null_space.transposed)

    def _as_weight(self, rows: Tensor) -> Tensor:
        oriented = self.null_space.oriented
        return oriented(rows.reshape(oriented(self.weight).shape)).to(self.weight.dtype)
