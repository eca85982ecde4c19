"""A few of a task's logits on a made-up input, by which any later change of the task shows.

The input has the form of the task's real ones, and none of their content.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from avalanche_ext.inspection.nests import ABSENT_CLASS, Nest, map_tensors, tensors_in

Form = dict[str, Any]  # one of: tensor, mapping, list, tuple, value
SIZE = 16
MAX_MADE_UP_VALUES = 2**24
# As shares of the largest logit. Another number of threads rounds differently, and another machine more so.
SAME_MACHINE, ANY_MACHINE = 1e-4, 5e-3
_PRODUCTS = {"linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_PRODUCTS |= {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
_PRODUCTS |= {"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward", "scaled_dot_product_attention"}


class ExactProducts(TorchFunctionMode):
    """Takes float32 products in float64, in this thread alone. Otherwise a GPU may round their factors to 10 bits, as
    it does in convolutions by default, and the logits would depend on the user's precision settings.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [args, kwargs or {}]
        is_product = getattr(func, "__name__", "") in _PRODUCTS and "out" not in given[1]
        if not is_product or {t.dtype for t in tensors_in(given) if t.is_floating_point()} != {torch.float32}:
            return func(*args, **given[1])
        args, kwargs = map_tensors(given, lambda t: t.double() if t.is_floating_point() else t)
        return map_tensors(func(*args, **kwargs), lambda t: t.float() if t.is_floating_point() else t)


def of(logits: Tensor) -> Tensor:
    present = logits[logits != ABSENT_CLASS]
    chosen = torch.arange(min(SIZE, len(present))) * len(present) // min(SIZE, len(present))
    return present[chosen.to(present.device)].cpu()


def agree(expected: Tensor, found: object, tolerance: float) -> bool:
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    if tolerance and expected.is_floating_point():
        tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    expected = expected.cpu().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max().clamp(min=0.1))
    return torch.allclose(expected, found.double(), rtol=0, atol=tolerance * scale, equal_nan=True)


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


def sample_shapes(form: Form) -> list[tuple[str, list[int], str]]:
    """Each tensor's place in the nest, the shape of one sample, and its type."""
    return [(place, shape[1:], dtype) for place, (shape, dtype, _) in _tensors(form)]


def is_too_large(form: Form) -> bool:
    return sum(math.prod(shape) for _, (shape, _, _) in _tensors(form)) > MAX_MADE_UP_VALUES


def _tensors(form: Form, place: str = "") -> list[tuple[str, Any]]:
    ((kind, content),) = form.items()
    if kind in ("tensor", "value"):
        return [(place, content)] if kind == "tensor" else []
    items = content.items() if kind == "mapping" else enumerate(content)
    return [found for key, inner in items for found in _tensors(inner, f"{place}/{key}")]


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
    if is_too_large(form):
        raise ValueError(f"an input of shape {tuple(shape)} is too large to make up")
    index = torch.arange(1, math.prod(shape) + 1).reshape(shape)
    scattered = (index % 8191).square() * 2654435761 % 8191
    values = span[1] - scattered % (span[1] - span[0] + 1) if span else (scattered + 1) / 8192
    return values.to(device, getattr(torch, dtype))
