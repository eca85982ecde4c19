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
        planes = [codes % 256, codes // 256] if len(values) > 256 else [codes]
        return {_KEY: values, "shape": list(nest.shape), "codes": [codec.encode(p.to(torch.uint8)) for p in planes]}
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
    planes = [codec.decode(plane, math.prod(packed["shape"])).long() for plane in packed["codes"]]
    codes = planes[0] if len(planes) == 1 else planes[0] + 256 * planes[1]
    return packed[_KEY][uploaded(codes, packed[_KEY].device)].reshape(packed["shape"])
