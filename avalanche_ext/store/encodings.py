"""The ways in which a task's tensor is stored. They nest, and none is ever changed once made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from avalanche_ext.core import codec, rounding
from avalanche_ext.core.devices import uploaded
from avalanche_ext.core.directions import correction, outputs_along
from avalanche_ext.store.masks import Masks, through_mask


class Source(Protocol):
    """What encodings are rebuilt from."""

    @property
    def shared(self) -> Mapping[str, Tensor]: ...

    @property
    def masks(self) -> Masks: ...

    @property
    def device(self) -> torch.device: ...

    def value(self, encoding: "Encoding") -> Tensor: ...

    def is_cached(self, encoding: "Encoding") -> bool: ...


class Encoding:
    def rebuild(self, source: Source) -> Tensor:
        raise NotImplementedError

    def form(self, source: Source) -> tuple[list[int], torch.dtype]:
        """The shape and type, without decoding anything."""
        return self.inputs()[0].form(source)

    def inputs(self) -> list["Encoding"]:
        return [value for value in vars(self).values() if isinstance(value, Encoding)]


@dataclass(frozen=True, eq=False)
class Exact(Encoding):
    value: Tensor

    def rebuild(self, source: Source) -> Tensor:
        return self.value

    def form(self, source: Source) -> tuple[list[int], torch.dtype]:
        return list(self.value.shape), self.value.dtype


@dataclass(frozen=True, eq=False)
class Shared(Encoding):
    """The tensor that all tasks read under this name. Later tasks may move it."""

    name: str

    def rebuild(self, source: Source) -> Tensor:
        return source.shared[self.name]

    def form(self, source: Source) -> tuple[list[int], torch.dtype]:
        return list(source.shared[self.name].shape), source.shared[self.name].dtype


@dataclass(frozen=True, eq=False, repr=False)
class Rounded(Encoding):
    """A change on a grid, added to an exact tensor, to another rounded change, or to zero."""

    parent: "Rounded | Exact | None"
    shape: list[int]
    dtype: str
    packed: bytes
    made_by: int | None  # a task

    def rebuild(self, source: Source) -> Tensor:
        chain, at = [self], self.parent
        while isinstance(at, Rounded) and not source.is_cached(at):  # A chain may be too long to recurse along.
            chain.append(at)
            at = at.parent
        dtype = self.form(source)[1]
        value = torch.zeros((), dtype=dtype, device=source.device) if at is None else source.value(at)
        for link in reversed(chain):
            value = value + uploaded(rounding.unpack(link.packed, link.shape), source.device).to(dtype)
        return value

    def form(self, source: Source) -> tuple[list[int], torch.dtype]:
        return self.shape, getattr(torch, self.dtype)


def rounded(parent: Rounded | Exact | None, like: Tensor, packed: bytes, task: int | None) -> Rounded | Exact:
    """`parent` itself if the change rounded to nothing."""
    if not packed and parent is not None:
        return parent
    packed = packed or rounding.STEP.pack(0) + codec.encode(torch.zeros(like.shape, dtype=torch.int8))
    return Rounded(parent, list(like.shape), str(like.dtype).removeprefix("torch."), packed, task)


@dataclass(frozen=True, eq=False)
class Sum(Encoding):
    own: Rounded | Exact
    shared: Shared

    def rebuild(self, source: Source) -> Tensor:
        return source.value(self.own) + source.value(self.shared)


@dataclass(frozen=True, eq=False)
class Masked(Encoding):
    """`dense` where `task`'s mask of `name` is set. Elsewhere it is `base`, or zero."""

    dense: Encoding
    base: Exact | None
    task: int
    name: str

    def rebuild(self, source: Source) -> Tensor:
        mask = uploaded(source.masks.of(self.task, self.name), source.device)
        return through_mask(source.value(self.dense), mask, None if self.base is None else self.base.value)


class Anchor(NamedTuple):
    """The fields of `Anchored` after its weight."""

    directions: Tensor
    outputs: Tensor
    transposed: bool


def anchor(weight: Tensor, directions: Tensor, transposed: bool) -> Anchor:
    return Anchor(directions, outputs_along(weight.T if transposed else weight, directions), transposed)


@dataclass(frozen=True, eq=False)
class Anchored(Encoding):
    """`weight`, corrected so that it gives `outputs` along the input `directions` wherever later tasks move it."""

    weight: Encoding
    directions: Tensor
    outputs: Tensor
    transposed: bool  # whether the weight has a column per output

    def rebuild(self, source: Source) -> Tensor:
        weight = self.weight.rebuild(source)  # Nothing else reads it, so it stays out of the cache.
        change = correction(weight.T if self.transposed else weight, self.directions, self.outputs)
        return weight + (change.T if self.transposed else change)


def unmasked(encoding: Encoding) -> Encoding:
    encoding = encoding.weight if isinstance(encoding, Anchored) else encoding
    return encoding.dense if isinstance(encoding, Masked) else encoding


KINDS: dict[str, type[Encoding]] = {kind.__name__: kind for kind in (Exact, Shared, Rounded, Sum, Masked, Anchored)}
