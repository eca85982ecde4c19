"""A cheaper way to Eq. 6 for a large dense layer, where projecting the gradient costs more than the layer itself.

Nothing here is needed to understand the method.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.inspection.copies import TrainingOnly

# Below this many multiplications, projecting the whole gradient costs less than a backward pass through Python.
MIN_WORK = 2_000_000


def inputs_are_cheaper(layer: Any, null_space: NullSpace) -> bool:
    """A GPU has arithmetic to spare, and DataParallel's replicas would share the replaced `forward`."""
    is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
    return is_plain and layer.weight.is_cpu and layer.weight.numel() * null_space.vectors >= MIN_WORK


class ProjectedInputs(TrainingOnly):
    """A dense layer's gradient is δᵀx, and (δᵀx) P equals δᵀ (x P). The latter is cheaper while the batch has fewer
    rows than the weight. So this stands in for the layer's `forward`, and projects x in the backward pass.
    """

    def __init__(self, layer: Any, factors: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        self._layer, self._factors = layer, factors
        self._is_wanted = self._is_done = False
        self._projected: Tensor | None = None
        self._hook: RemovableHandle | None = None
        vars(layer)["forward"] = self._forward

    def project_next_backward(self) -> None:
        """Other backward passes, such as those of another plugin, get the plain gradient."""
        weight = self._layer.weight
        self._is_wanted = weight.grad is None and weight.requires_grad
        if self._is_wanted and self._hook is None:
            self._hook = weight.register_hook(unserializable_hook(lambda gradient: self._see_whole_gradient(gradient)))

    def were_projected(self) -> bool:
        is_done, self._is_wanted, self._is_done = self._is_done, False, False
        return is_done

    def weight_gradient(self, output: Tensor, x: Tensor) -> Tensor:
        if not self._is_wanted:
            return output.T @ x.to(output.dtype)
        output, x = self._factors(output, x)
        self._projected = (output.T @ x.to(output.dtype)).to(self._layer.weight.dtype)
        return self._projected

    def release(self) -> None:
        vars(self._layer).pop("forward", None)
        if self._hook is not None:
            self._hook.remove()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hook": None}  # A pickled weight loses its hooks.

    def _see_whole_gradient(self, gradient: Tensor) -> None:
        """If a penalty, or another use of the weight, has added to our gradient, the sum is another tensor."""
        self._is_done = self._projected is not None and gradient.data_ptr() == self._projected.data_ptr()
        self._is_wanted, self._projected = False, None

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
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            output @ weight.to(output.dtype) if for_x else None,
            ctx.inputs.weight_gradient(output, x) if for_weight else None,
            output.sum(0) if for_bias else None,
            None,
        )
