"""A few of a task's logits on a made-up input, by which any later change of the task shows."""

import torch
from torch import Tensor

from avalanche_ext.inspection.heads import ABSENT_CLASS

SIZE = 16
# As shares of the largest logit. Another number of threads rounds differently, and another machine more so.
SAME_MACHINE, ANY_MACHINE = 1e-4, 5e-3


def of(logits: Tensor) -> Tensor:
    present = logits[logits != ABSENT_CLASS]
    chosen = torch.arange(min(SIZE, len(present))) * len(present) // min(SIZE, len(present))
    return present[chosen.to(present.device)].cpu()


def agree(expected: Tensor, found: Tensor | None, tolerance: float) -> bool:
    if found is None or found.shape != expected.shape:
        return False
    if tolerance and expected.is_floating_point():
        tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    expected = expected.cpu().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max().clamp(min=0.1))
    return torch.allclose(expected, found.double(), rtol=0, atol=tolerance * scale, equal_nan=True)
