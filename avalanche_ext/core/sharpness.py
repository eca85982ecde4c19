"""OSN's sharpness-aware step (Eq. 8) and mixed batches (Eq. 9)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


@torch.no_grad()
def ascend(weights: Sequence[Tensor], gradients: Sequence[Tensor], radius: float) -> list[Tensor]:
    """Step `weights` up the gradient by `radius` in all, and return their old values."""
    before = [weight.clone() for weight in weights]
    scale = radius / torch.nn.utils.get_total_norm(gradients).clamp(min=1e-12)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.addcmul_(gradient, scale)
    return before


class MixedBatch(NamedTuple):
    x: Tensor
    y: Tensor
    other_y: Tensor
    gamma: float

    def loss(self, criterion: Callable[[Tensor, Tensor], Tensor], logits: Tensor) -> Tensor:
        """For cross-entropy this equals the loss on Eq. 9's mixed labels, and it needs no soft targets."""
        return torch.lerp(criterion(logits, self.other_y), criterion(logits, self.y), self.gamma)


def mix(x: Tensor, y: Tensor, gamma: float) -> MixedBatch:
    partner = torch.randperm(len(x), device=x.device)
    return MixedBatch(x.index_select(0, partner).lerp_(x, gamma), y, y.index_select(0, partner), gamma)
