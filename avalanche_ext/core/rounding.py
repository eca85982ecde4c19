"""Round weight changes to a grid, as finely as a number of bytes allows."""

import math
import struct
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from avalanche_ext.core import codec
from avalanche_ext.core.batched import as_numbers, on_host

MAX_LEVEL = 127
STEP = struct.Struct("<f")
ESTIMATE_FROM = 16384
SHRINKS = (0.0, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)  # in grid steps


def choose_steps(changes: Mapping[str, Tensor], budget: int) -> dict[str, float]:
    """A grid step per tensor, such that all are estimated to code into `budget` bytes.

    Steps grow with a change's spread and with the root of its size, so small layers get more bits per weight.
    """
    sampled = on_host({name: _sample(change) for name, change in changes.items()})
    peaks = as_numbers([change.abs().max() for change in changes.values()])
    norms = as_numbers([change.float().norm() for change in changes.values()])
    finest = {name: peak / MAX_LEVEL for name, peak in zip(changes, peaks, strict=True)}
    largest = max((change.numel() for change in changes.values()), default=1)
    unit = {name: norm / math.sqrt(largest) for name, norm in zip(changes, norms, strict=True)}

    def steps(coarseness: float) -> dict[str, float]:
        return {name: _storable(max(finest[name], coarseness * unit[name], 1e-30)) for name in changes}

    def estimate(grid: Mapping[str, float]) -> float:
        return sum(len(pack(sampled[n], grid[n])) * changes[n].numel() / len(sampled[n]) for n in changes)

    low, high = -8.0, 8.0
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if estimate(steps(2**middle)) <= budget else (middle, high)
    return steps(2**high)


def pack_within(changes: Mapping[str, Tensor], steps: Mapping[str, float], budget: int) -> dict[str, bytes]:
    """Code `changes` on `steps`. If their real size is over `budget`, values that only just reach a level first give
    it up, which keeps the grid that training settled on. After that the grid gets coarser.
    """
    changes, coarseness, shrinks = on_host(changes), 1.0, iter(SHRINKS)
    shrink = next(shrinks)
    while True:
        packed = {
            name: pack(softshrink(change, shrink * steps[name]), _storable(steps[name] * coarseness))
            for name, change in changes.items()
        }
        if sum(map(len, packed.values())) <= max(budget, 0):
            return packed
        if not (shrink := next(shrinks, 0.0)):
            coarseness *= 1.08


def levels(change: Tensor, step: float) -> Tensor:
    return (change / step).round_().clamp_(-MAX_LEVEL, MAX_LEVEL)


def pack(change: Tensor, step: float) -> bytes:
    """The step and the coded levels, or nothing for a change that rounds to zero."""
    symbols = levels(change.float(), step).to(torch.int8)
    return STEP.pack(step) + codec.encode(symbols) if symbols.any() else b""


def unpack(packed: bytes, shape: Sequence[int]) -> Tensor:
    symbols = codec.decode(packed[STEP.size :], math.prod(shape)).view(torch.int8)
    return symbols.reshape(tuple(shape)).float() * STEP.unpack_from(packed)[0]


def _storable(step: float) -> float:
    return STEP.unpack(STEP.pack(step))[0]


def _sample(change: Tensor) -> Tensor:
    """Evenly spaced whole rows, which keep the runs of zeros that the coder exploits."""
    return change[:: max(1, change.numel() // ESTIMATE_FROM)].reshape(-1)
