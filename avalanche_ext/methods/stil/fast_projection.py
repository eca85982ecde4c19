"""Two cheaper ways to Eq. 6 for a large dense layer, where projecting the gradient costs more than the layer itself.

Nothing here is needed to understand the method.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.inspection.copies import TrainingOnly

# Below this many multiplications, projecting the whole gradient costs less than a backward pass through Python.
MIN_WORK = 2_000_000
PROJECT_DISTANCE_EVERY = 16


def cheapest_projection(
    layer: Any, null_space: NullSpace, under_sgd: bool
) -> Literal["gradient", "inputs", "distance"]:
    """With "distance", the layer steps freely, and the sum of its steps is projected every few steps. That needs SGD,
    since Adam would size its steps by the directions that are then removed.
    """
    if type(layer) is not nn.Linear or "forward" in vars(layer) or layer.weight.numel() * null_space.vectors < MIN_WORK:
        return "gradient"
    if under_sgd and null_space.vectors > len(layer.weight):
        return "distance"
    # A GPU has arithmetic to spare, and DataParallel's replicas would share the replaced `forward`.
    return "inputs" if layer.weight.is_cpu else "gradient"


class ProjectedInputs(TrainingOnly):
    """A dense layer's gradient is δᵀx, and (δᵀx) P equals δᵀ (x P). The latter is cheaper while the batch has fewer
    rows than the weight. So this stands in for the layer's `forward`, and projects x in the backward pass.
    """

    def __init__(self, layer: Any, null_space: NullSpace) -> None:
        self._layer, self._null_space = layer, null_space
        self._is_wanted = self._is_done = False
        vars(layer)["forward"] = self._forward

    def project_next_backward(self) -> None:
        """Other backward passes, such as those of another plugin, get the plain gradient."""
        self._is_wanted = True

    def were_projected(self) -> bool:
        is_done, self._is_wanted, self._is_done = self._is_done, False, False
        return is_done

    def for_gradient(self, x: Tensor) -> Tensor:
        self._is_done |= self._is_wanted
        return self._null_space.project(x) if self._is_wanted else x

    def release(self) -> None:
        vars(self._layer).pop("forward", None)

    def _forward(self, input: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if input.dim() == 2 and len(input) < len(weight) and torch.is_grad_enabled():
            return _LinearWithProjectedInputs.apply(input, weight, bias, self)
        return F.linear(input, weight, bias)


class _LinearWithProjectedInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: ProjectedInputs) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.inputs = inputs
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (output,) = ctx.saved_tensors, gradients
        x, weight = ctx.inputs.for_gradient(x).to(output.dtype), weight.to(output.dtype)
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            output @ weight if for_x else None,
            output.T @ x if for_weight else None,
            output.sum(0) if for_bias else None,
            None,
        )
