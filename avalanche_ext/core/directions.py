"""Hold a weight's outputs still along a few input directions, however the weight changes.

`directions` (groups, width, r) are 8-bit integers, of which only each column's direction matters. `outputs`
(groups, out, r) are 16-bit floats. A weight has a row per output here, and any shape that flattens to (out, width).
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from avalanche_ext.core.devices import precise

LARGEST_HALF = torch.finfo(torch.float16).max


def in_8_bits(vectors: Tensor) -> Tensor:
    """Each column of `vectors` (groups, width, r) is scaled to fill the range, and rounded."""
    largest = vectors.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return (127 * vectors / largest).round().to(torch.int8).contiguous()


def outputs_along(weight: Tensor, directions: Tensor) -> Tensor:
    """Y = W U. The product is taken in float64, so that it rounds to the same 16 bits on any machine."""
    rows = precise(weight).reshape(len(directions), -1, directions.shape[1])
    return (rows @ _unit_length(directions)).clamp(-LARGEST_HALF, LARGEST_HALF).half().to(weight.device)


def correction(weight: Tensor, directions: Tensor, outputs: Tensor) -> Tensor:
    """(Y - W U) U⁺, the smallest change that gives `weight` these outputs again.

    W U is rounded as Y was, so the correction of a weight that has not moved is exactly zero. Rounded directions are
    not quite orthogonal, which is why U⁺ is the pseudo-inverse and not the transpose.
    """
    drift = precise(outputs) - precise(outputs_along(weight, directions))
    change = drift @ torch.linalg.pinv(_unit_length(directions))
    return change.reshape(weight.shape).to(weight.dtype).to(weight.device)


def _unit_length(directions: Tensor) -> Tensor:
    return normalize(precise(directions), dim=1)
