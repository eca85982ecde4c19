"""Keep a weight's movement in a null space (STIL's Eq. 6 and 7)."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_ext.core.subspace import NullSpace

# Below this many multiplications, projecting the whole gradient costs less than a backward pass through Python.
MIN_WORK_FOR_INPUTS = 2_000_000


class ProjectedWeight:
    """The gradient is projected so that the optimizer sees only free directions. The distance really travelled
    is projected again, because Adam, weight decay and other plugins' penalties leave the null space.

    Projecting the gradient of a dense layer with more basis vectors than outputs costs more than the layer. If it
    `may_step_freely`, only its distance is projected.
    """

    def __init__(
        self, weight: nn.Parameter, null_space: NullSpace, layer: nn.Module, may_step_freely: bool = False
    ) -> None:
        self.weight, self.null_space = weight, null_space
        self.armed = False
        self.start = weight.detach().clone()
        self._projected_through_inputs = False
        is_large = weight.numel() * null_space.vectors >= MIN_WORK_FOR_INPUTS
        is_dense = is_large and type(layer) is nn.Linear and "forward" not in vars(layer)
        self.steps_freely = may_step_freely and is_dense and null_space.vectors > len(weight)
        self._linear = cast(nn.Linear, layer) if is_dense and not self.steps_freely else None
        if self._linear is not None:
            vars(self._linear)["forward"] = self._forward

    def release(self) -> None:
        if self._linear is not None:
            vars(self._linear).pop("forward", None)

    def project_gradient(self) -> None:
        if not (self._projected_through_inputs or self.steps_freely) and self.weight.grad is not None:
            self.null_space.project_in_place(self.weight.grad)
        self.armed = self._projected_through_inputs = False

    @torch.no_grad()
    def correct(self) -> None:
        self.weight.copy_(self.start + self.null_space.project(self.weight - self.start))

    def _forward(self, input: Tensor) -> Tensor:
        assert self._linear is not None
        # δᵀ(xP) equals (δᵀx)P, and is cheaper while the batch has fewer rows than the weight.
        if input.dim() == 2 and len(input) < len(self.weight) and torch.is_grad_enabled():
            return _LinearWithProjectedInputs.apply(input, self.weight, self._linear.bias, self)
        return F.linear(input, self.weight, self._linear.bias)


class _LinearWithProjectedInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, projected: ProjectedWeight) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.projected = projected
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (output,) = ctx.saved_tensors, gradients
        if ctx.projected.armed:
            x = ctx.projected.null_space.project(x)
            ctx.projected._projected_through_inputs = True
        if x.dtype != output.dtype or weight.dtype != output.dtype:
            x, weight = x.to(output.dtype), weight.to(output.dtype)
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            output @ weight if for_x else None,
            output.T @ x if for_weight else None,
            output.sum(0) if for_bias else None,
            None,
        )
