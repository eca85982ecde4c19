"""How one weight may move during one task, and how its steps are held to that."""

import torch
from torch import Tensor, nn

from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.methods.stil.fast_projection import ProjectedInputs, inputs_are_cheaper


class Constraint:
    """Bases have the shape (groups, inputs, k), and a weight or a gradient (groups, outputs, inputs). `groups` is 1
    except in grouped convolutions.

    :param closed: A basis along which the weight never moves.
    :param damped: Further directions, along which the optimizer's steps lose the share `damping`.
    :param damping: One share for all of those, or one for each, as (groups, k).
    :param own: Directions outside `closed`. What moves along them is this task's correction, which no other task reads.
    """

    def __init__(
        self, closed: Tensor, damped: Tensor | None = None, damping: Tensor | float = 1, own: Tensor | None = None
    ) -> None:
        self.closed, self.damping = closed, damping
        self.damped, self.own = (basis if basis is not None and basis.numel() else None for basis in (damped, own))

    def extra_step(self, gradient: Tensor, optimizer: torch.optim.Optimizer, rate: float) -> Tensor | None:
        """Override this to add a step of your own along `damped`, after each of the optimizer's."""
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
        self.by_gradient, is_cheaper = by_gradient, inputs_are_cheaper(layer, self._for_steps)
        self.inputs = ProjectedInputs(layer, self._for_steps) if by_gradient and is_cheaper else None
        self.damps_steps = constraint.damped is not None and not by_gradient
        self._before_step = start.clone() if self.damps_steps else start

    def before_backward(self) -> None:
        if self.inputs is not None:
            self.inputs.project_next_backward()

    def project_gradient(self) -> None:
        """Eq. 6."""
        is_done = self.inputs is not None and self.inputs.were_projected()
        if self.by_gradient and not is_done and self.weight.grad is not None:
            self.weight.grad.copy_(self._for_steps.project(self.weight.grad))

    def before_update(self) -> None:
        self._before_step.copy_(self.weight.detach())

    def damp_step(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        step = self._for_steps.project(self.weight - self._before_step)
        if self.constraint.has_extra_step and (gradient := self.weight.grad) is not None:
            rows = self._as_rows(gradient).nan_to_num(0, 0, 0)  # A user's own loss scaling overflows now and then.
            if (extra := self.constraint.extra_step(rows, optimizer, rate)) is not None:
                step += self._as_weight(extra)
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
