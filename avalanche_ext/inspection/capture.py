"""Read what layers receive, through hooks that last one block."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.core.devices import precise, uploaded
from avalanche_ext.core.seeding import generator
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.inspection.layers import rule_for
from avalanche_ext.inspection.nests import Nest, row_count, tensors_in
from avalanche_ext.inspection.tensors import NamedTensors

Forward = Callable[[Nest], Any]  # runs one batch

MAX_FEATURES = 1024
MAX_ROWS_PER_SAMPLE = 32
MIN_GRAM_BYTES = 32 * 2**20


@contextmanager
def watching(modules: Mapping[str, nn.Module], see: Callable[[str, nn.Module, Any, Any], None]) -> Iterator[None]:
    """Call `see(name, module, args, kwargs)` before each forward call of `modules`."""
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(see, name), with_kwargs=True))
        yield


@contextmanager
def watching_rows(model: NamedTensors, names: Collection[str], see: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call `see(weight name, rows)` with the rows (groups, n, width) that each named weight multiplies."""
    name_of = {id(model[name]): name for name in names}

    def apply_rule(_: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        rule = rule_for(module)
        for attribute, rows in (rule(module, *args, **kwargs) if rule else {}).items():
            if name := name_of.get(id(getattr(module, attribute))):
                see(name, rows if rows.dim() == 3 else rows[None])

    holders = {n: m for n, m in model.modules.items() if any(id(p) in name_of for p in m.parameters(recurse=False))}
    with watching(holders, apply_rule):
        yield


def collect_grams(
    model: NamedTensors,
    names: Collection[str],
    forward: Forward,
    batches: Callable[[], Iterable[Nest]],
    raw: Collection[str],
) -> Iterator[tuple[str, InputGram]]:
    """Yields the inputs of each weight that `batches` reach. Patches and positions are thinned at random. The weights
    `raw` read the data itself.

    The Gram matrices of all layers can outweigh the model many times. So one pass over the batches measures only as
    many layers as take half the model's bytes, and always at least one.
    """
    budget = max(MIN_GRAM_BYTES, sum(weight.nbytes for weight in model.parameters.values()) // 2)
    grams: dict[str, InputGram] = {}
    deferred = set(names)

    def see(name: str, rows: Tensor) -> None:
        if name in deferred or not rows.numel():
            return
        with torch.autocast(rows.device.type, enabled=False):
            kept = _thinned(rows, MAX_ROWS_PER_SAMPLE * row_count(batch))
            variance = kept.shape[1] * _variance_between_samples(rows, row_count(batch))
            grams.setdefault(name, InputGram(name in raw)).add(kept, variance)
        while len(grams) > 1 and sum(gram.nbytes for gram in grams.values()) > budget:
            deferred.add(grams.popitem()[0])

    while deferred:
        watched, deferred = deferred, set()
        for batch in batches():
            with watching_rows(model, watched - deferred, see):
                forward(batch)
        while grams:
            yield grams.popitem()


def _thinned(rows: Tensor, most: int) -> Tensor:
    """A copy, since the model may go on to overwrite a layer's input."""
    return rows[:, torch.randperm(rows.shape[1], device=rows.device)[:most]] if rows.shape[1] > most else rows.clone()


def _variance_between_samples(rows: Tensor, samples: int) -> Tensor | float:
    """Of an average row, about the mean of its own position. It is infinite where a batch cannot tell."""
    if samples == 1 or rows.shape[1] <= samples or rows.shape[1] % samples:
        return math.inf
    by_sample = rows.unflatten(1, (samples, -1))
    return precise(by_sample.to(torch.promote_types(rows.dtype, torch.float32)).var(1).sum(-1).mean(-1, keepdim=True))


def layer_features(
    model: NamedTensors, layers: Iterable[str], forward: Forward, batches: Iterable[Nest]
) -> dict[str, Tensor]:
    """Each layer's input as (samples, features). A layer that takes no real numbers per sample is left out."""
    chunks: dict[str, list[Tensor]] = {name: [] for name in layers if name in model.modules}
    seen: dict[str, Tensor | None] = {}
    samples = 0

    def see(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if name not in seen:
            seen[name] = _per_sample(module, next(iter((*args, *kwargs.values())), None), row_count(batch))

    with watching({name: model.modules[name] for name in chunks}, see):
        for batch in batches:
            seen.clear()
            forward(batch)
            samples += row_count(batch)
            for name, features in seen.items():
                if features is not None:
                    chunks[name].append(features)
    whole = {name: parts for name, parts in chunks.items() if sum(map(len, parts)) == samples}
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
        flat = flat[:, uploaded(_coordinates(flat.shape[1]), flat.device)]
    return flat.to(torch.float32, copy=True)


def _sequence_first(module: nn.Module) -> bool:
    return getattr(module, "batch_first", True) is False


@cache
def _coordinates(width: int) -> Tensor:
    """A fixed random subset of coordinates keeps squared distances, up to scale, in bounded memory."""
    return torch.randperm(width, generator=generator("coordinates"))[:MAX_FEATURES].sort().values


def embeddings(model: NamedTensors, layers: Sequence[str], x: Nest, run: Callable[[], Any]) -> list[Tensor]:
    """What each layer receives, or what a layer norm gives, averaged over positions."""
    seen: dict[str, Tensor] = {}

    def see(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        seen[name] = next(tensors_in(output if isinstance(module, nn.LayerNorm) else [args, kwargs]))

    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(model.modules[name].register_forward_hook(partial(see, name), with_kwargs=True))
        run()
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    return [_averaged(model.modules[name], seen[name].float(), row_count(x), mask) for name in layers]


def _averaged(layer: nn.Module, value: Tensor, rows: int, mask: Tensor | None) -> Tensor:
    if hasattr(layer, "kernel_size"):
        value = value.movedim(1, -1)
    if len(value) != rows and value.dim() == 3 and value.shape[1] == rows:
        value = value.transpose(0, 1)
    value = value.reshape(rows, -1, value.shape[-1])
    if mask is None or mask.shape != value.shape[:2]:
        return value.mean(1)
    # Padding depends on the batch's other rows.
    return value.where(mask[..., None] != 0, 0).sum(1) / mask.count_nonzero(1).clamp(min=1)[:, None]
