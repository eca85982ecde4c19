"""Loss scaling, without which small float16 gradients round to zero."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

# Every task starts from it. Torch's 65,536 would skip several steps of each.
FIRST_SCALE = 1024.0


class LossScaling:
    """Does nothing, unless it is made for float16. Plugins see the gradients at their true size."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.is_on = dtype == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, FIRST_SCALE, enabled=self.is_on)
        self._is_scaled = False  # whether this step's backward pass was ours

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        self.scaled(loss).backward(retain_graph=retain_graph)
        self._is_scaled = self.is_on

    def unscale(self, optimizer: Optimizer) -> None:
        gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        self._is_scaled = self._is_scaled and any(gradient is not None for gradient in gradients)
        if self._is_scaled:
            self._scaler.unscale_(optimizer)

    def step(self, optimizer: Optimizer, plain_step: Callable[[], object]) -> None:
        """A step whose gradient has overflowed is skipped."""
        if not self._is_scaled:
            plain_step()
            return
        self._is_scaled = False
        self._scaler.step(optimizer)
        self._scaler.update()

    def unless_overflowed(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients or, if one of them has overflowed, zeros. To branch on that would wait for a GPU."""
        if not self.is_on or not gradients:
            return gradients
        is_finite = torch.nn.utils.get_total_norm(gradients, torch.inf).isfinite()
        return [gradient.where(is_finite, 0) for gradient in gradients]
