"""Inputs and outputs that are one tensor, or any nest of dicts, lists and tuples over tensors."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.core.devices import uploaded
from avalanche_ext.errors import UnsafeModelError

Nest = Any
ABSENT_CLASS = -1000.0  # the logit that Avalanche gives a masked class


def map_tensors(nest: Nest, change: Callable[[Tensor], Any]) -> Nest:
    """Unlike torch's pytree, this enters any Mapping, such as a tokenizer's output, and keeps its type."""
    if isinstance(nest, Tensor):
        return change(nest)
    if isinstance(nest, Mapping):
        return type(nest)({key: map_tensors(value, change) for key, value in nest.items()})  # type: ignore[call-arg]
    if isinstance(nest, list | tuple):
        items = [map_tensors(value, change) for value in nest]
        return getattr(nest, "_make", type(nest))(items)
    return nest


def tensors_in(nest: Nest) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, Mapping | list | tuple):
        for value in nest.values() if isinstance(nest, Mapping) else nest:
            yield from tensors_in(value)


def checksum(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def row_count(nest: Nest) -> int:
    return nest.shape[0] if isinstance(nest, Tensor) else len(next(tensors_in(nest)))


def take_rows(nest: Nest, rows: Tensor | slice) -> Nest:
    def taken(tensor: Tensor) -> Tensor:
        return tensor[rows if isinstance(rows, slice) or not rows.is_cpu else uploaded(rows, tensor.device)]

    return map_tensors(nest, lambda tensor: taken(tensor) if tensor.dim() else tensor)


def to_device(nest: Nest, device: torch.device, non_blocking: bool = False) -> Nest:
    return map_tensors(nest, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def logits_of(outputs: Nest) -> Tensor:
    """The outputs themselves, their `logits`, or else their first tensor that is no loss. A model that answers
    questions gives (samples, 2, tokens): the scores of the answer's start, and of its end.
    """
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping) and "start_logits" in outputs and "end_logits" in outputs:
        return torch.stack([outputs["start_logits"], outputs["end_logits"]], 1)
    named = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
    logits = next((tensor for tensor in tensors_in([named, outputs]) if tensor.dim()), None)
    if logits is None:
        raise UnsafeModelError(f"The model returned a {type(outputs).__name__} with no logits. Return a tensor.")
    return logits


def widen(logits: Tensor, width: int) -> Tensor:
    missing = width - logits.shape[1]
    return nn.functional.pad(logits, (0, missing), value=ABSENT_CLASS) if missing > 0 else logits


def merge(parts: Sequence[Any], rows: Sequence[Tensor]) -> Any:
    """Put the outputs of several tasks back in the batch's order."""
    first = parts[0]
    if isinstance(first, Mapping):
        return type(first)({key: merge([part[key] for part in parts], rows) for key in first})  # type: ignore[call-arg]
    if isinstance(first, list | tuple):
        return getattr(first, "_make", type(first))([merge(column, rows) for column in zip(*parts, strict=True)])
    if not isinstance(first, Tensor):
        return first
    if first.dim() == 0:  # a loss
        return sum(part * len(own) for part, own in zip(parts, rows, strict=True)) / sum(map(len, rows))
    if first.dim() == 2:
        width = max(part.shape[1] for part in parts)
        parts = [widen(part, width) for part in parts]
    return torch.cat(list(parts))[torch.cat(list(rows)).argsort()]


def joined(parts: Sequence[Any], sizes: Sequence[int] | None = None) -> Any:
    """One after another. Outputs may hold a loss, so they come with the `sizes` of their batches."""
    sizes = sizes or list(map(row_count, parts))
    return merge(parts, torch.arange(sum(sizes)).split(list(sizes)))
