"""OSN's sharpness-aware step (Eq. 8)."""

from collections.abc import Sequence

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
