"""One operation, or one wait, for a whole list of tensors. A small model on a GPU is bound by the number of both."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor


@torch.no_grad()
def copy_all(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    alike: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.device == source.device and target.dtype == source.dtype:
            alike.setdefault((target.device, target.dtype), []).append((target, source))
        else:
            target.copy_(source)
    for pairs in alike.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    clones = list(map(torch.empty_like, tensors))
    copy_all(clones, tensors)
    return clones


def as_numbers(scalars: Sequence[Tensor]) -> list[float]:
    """The values of tensors without dimensions."""
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist() if scalars else []


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors on the CPU. Those of one type are fetched together."""
    fetched = dict(tensors)
    for dtype in {tensor.dtype for tensor in tensors.values() if not tensor.is_cpu}:
        alike = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype and not tensor.is_cpu}
        parts = (
            torch.cat([t.detach().reshape(-1) for t in alike.values()]).cpu().split([t.numel() for t in alike.values()])
        )
        fetched |= {name: part.view(tensor.shape) for (name, tensor), part in zip(alike.items(), parts, strict=True)}
    return fetched


def equal_names(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> set[str]:
    """The names under which both hold the same values, in the same type and on the same device."""

    def form(tensor: Tensor) -> tuple[object, ...]:
        return tensor.shape, tensor.dtype, tensor.device

    pairs = {
        name: (own, theirs[name]) for name, own in ours.items() if name in theirs and form(own) == form(theirs[name])
    }
    on_device = {name: (a == b).all() for name, (a, b) in pairs.items() if not a.is_cpu}
    equal = {name for name, is_equal in zip(on_device, as_numbers(list(on_device.values())), strict=True) if is_equal}
    return equal | {name for name, (a, b) in pairs.items() if a.is_cpu and torch.equal(a, b)}
