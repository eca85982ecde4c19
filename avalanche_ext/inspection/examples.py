"""Made-up inputs that have the form of a task's real ones, and none of their content."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.inspection.nests import Nest

Form = dict[str, Any]  # one of: tensor, mapping, list, tuple, value


def form_of(x: Nest) -> Form:
    if isinstance(x, Tensor):
        # Whole numbers may index a table, so they keep their range.
        span = [] if x.is_floating_point() or x.is_complex() or not x.numel() else [int(x.min()), int(x.max())]
        return {"tensor": [list(x.shape), str(x.dtype).removeprefix("torch."), span]}
    if isinstance(x, Mapping):
        return {"mapping": {key: form_of(value) for key, value in x.items()}}
    if isinstance(x, list | tuple):
        return {"list" if isinstance(x, list) else "tuple": list(map(form_of, x))}
    return {"value": x if type(x) in (bool, int, float) else None}


def made_up(form: Form, device: torch.device) -> Nest:
    """The same on every machine and version of torch, since it draws no random numbers."""
    ((kind, content),) = form.items()
    if kind == "mapping":
        return {key: made_up(value, device) for key, value in content.items()}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(made_up(value, device) for value in content)
    if kind == "value":
        return content
    shape, dtype, span = content
    index = torch.arange(1, math.prod(shape) + 1).reshape(shape)
    scattered = (index % 8191).square() * 2654435761 % 8191
    values = span[1] - scattered % (span[1] - span[0] + 1) if span else (scattered + 1) / 8192
    return values.to(device, getattr(torch, dtype))
