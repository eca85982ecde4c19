"""Read what layers receive, through hooks that last one block."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.core.layers import rule_for
from avalanche_ext.core.seeding import generator
from avalanche_ext.core.slots import Slots

Forward = Callable[[Tensor], Any]

MAX_FEATURES = 1024
CHUNK = 100


@contextmanager
def watching(modules: Mapping[str, nn.Module], see: Callable[[str, nn.Module, Any, Any], None]) -> Iterator[None]:
    """Call `see(name, module, args, kwargs)` before each forward call of `modules`."""
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(see, name), with_kwargs=True))
        yield


@contextmanager
def watching_rows(slots: Slots, names: Collection[str], see: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call `see(weight name, rows)` with the rows (groups, n, width) that each named weight multiplies."""
    name_of = {id(slots[name]): name for name in names}

    def apply_rule(_: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        rule = rule_for(module)
        for attribute, rows in (rule(module, *args, **kwargs) if rule else {}).items():
            if name := name_of.get(id(getattr(module, attribute))):
                see(name, rows if rows.dim() == 3 else rows[None])

    holders = {n: m for n, m in slots.modules.items() if any(id(p) in name_of for p in m.parameters(recurse=False))}
    with watching(holders, apply_rule):
        yield


def layer_features(slots: Slots, layers: Iterable[str], forward: Forward, x: Tensor) -> dict[str, Tensor]:
    """Each layer's input as (samples, features). A layer that takes no real numbers per sample is left out."""
    chunks: dict[str, list[Tensor]] = {name: [] for name in layers if name in slots.modules}
    seen: dict[str, Tensor | None] = {}

    def see(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if name not in seen:
            seen[name] = _per_sample(module, next(iter((*args, *kwargs.values())), None), len(chunk))

    with watching({name: slots.modules[name] for name in chunks}, see):
        for chunk in x.split(CHUNK):
            seen.clear()
            forward(chunk)
            for name, features in seen.items():
                if features is not None:
                    chunks[name].append(features)
    whole = {name: parts for name, parts in chunks.items() if sum(map(len, parts)) == len(x)}
    return {name: torch.cat(parts) for name, parts in whole.items() if len({p.shape[1] for p in parts}) == 1}


def _per_sample(module: nn.Module, value: object, samples: int) -> Tensor | None:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dim() < 2:
        return None
    if value.dim() == 3 and value.shape[1] == samples and (len(value) != samples or _sequence_first(module)):
        value = value.transpose(0, 1)
    if len(value) % samples:
        return None
    flat = value.reshape(samples, -1)
    if flat.shape[1] > MAX_FEATURES:
        flat = flat[:, _coordinates(flat.shape[1]).to(flat.device)]
    return flat.to(torch.float32, copy=True)


def _sequence_first(module: nn.Module) -> bool:
    return getattr(module, "batch_first", True) is False


@cache
def _coordinates(width: int) -> Tensor:
    """A fixed random subset of coordinates keeps squared distances, up to scale, in bounded memory."""
    return torch.randperm(width, generator=generator("coordinates"))[:MAX_FEATURES].sort().values
