"""Keep samples as compactly as they came. Pixels that were bytes take few distinct values, however they were scaled."""

import math
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core import codec
from avalanche_ext.core.devices import uploaded

_KEY = "palette"


def pack(nest: Any) -> Any:
    """Without loss. A tensor with many distinct values stays as it is."""
    if isinstance(nest, Tensor):
        values, codes = nest.unique(return_inverse=True)
        if len(values) > min(2**15, nest.numel() // 4) or nest.element_size() == 1 or values.isnan().any():
            return nest
        codes = codes.flatten().cpu()
        # In a photograph, neighbouring pixels are alike, so the steps between them take fewer bits.
        steps = codes.diff(prepend=codes.new_zeros(1)) % len(values)
        coded = {"codes": _encoded(codes, len(values)), "steps": _encoded(steps, len(values))}
        shorter = min(coded, key=lambda kind: sum(map(len, coded[kind])))
        return {_KEY: values, "shape": list(nest.shape), shorter: coded[shorter]}
    if isinstance(nest, list | tuple):
        return list(map(pack, nest))
    return {key: pack(value) for key, value in nest.items()} if hasattr(nest, "items") else nest


def unpack(packed: Any) -> Any:
    if isinstance(packed, list):
        return list(map(unpack, packed))
    if not isinstance(packed, dict):
        return packed
    if _KEY not in packed:
        return {key: unpack(value) for key, value in packed.items()}
    values, count = packed[_KEY], math.prod(packed["shape"])
    if "steps" in packed:
        codes = _decoded(packed["steps"], count).cumsum(0) % len(values)
    else:
        codes = _decoded(packed["codes"], count)
    return values[uploaded(codes, values.device)].reshape(packed["shape"])


def _encoded(numbers: Tensor, limit: int) -> list[bytes]:
    planes = [numbers % 256, numbers // 256] if limit > 256 else [numbers]
    return [codec.encode(plane.to(torch.uint8)) for plane in planes]


def _decoded(coded: list[bytes], count: int) -> Tensor:
    planes = [codec.decode(plane, count).long() for plane in coded]
    return planes[0] if len(planes) == 1 else planes[0] + 256 * planes[1]
