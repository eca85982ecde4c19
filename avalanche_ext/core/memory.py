"""What finished tasks leave behind, and how each one's weights are rebuilt from it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from avalanche_ext.core import codec, rounding
from avalanche_ext.core.masks import through_mask
from avalanche_ext.core.slots import Values
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.errors import StateFileError

# What a chain of changes starts from. Real changes have ids from 0.
ZERO, ORIGIN = -1, -2
MIN_CACHE_BYTES = 32 * 2**20
CACHED_MODELS = 3


class Change(TypedDict):
    parent: int
    shape: list[int]
    packed: bytes


class TaskRecord(TypedDict):
    own: Values  # exact copies
    changes: dict[str, int]  # the last change of each rounded tensor; added to a shared one of that name


class MaskGroup(TypedDict):
    tasks: list[int]
    coded: dict[str, bytes]


class MemoryState(TypedDict):
    origin: Values  # the model before the first task
    shared: Values  # read by every task
    tasks: dict[int, TaskRecord]  # the task trained last comes last
    changes: dict[int, Change]
    masks: list[MaskGroup]
    pretrained: bool  # masked-out weights fall back on the origin, not on zero


class TaskMemory:
    """Stored tensors are replaced, never written to. A finished task reads only stored tensors, so training the
    live model cannot reach it.
    """

    def __init__(self, state: MemoryState | None = None) -> None:
        self.state = state or MemoryState(origin={}, shared={}, tasks={}, changes={}, masks=[], pretrained=False)
        self._cache: OrderedDict[Hashable, Tensor] = OrderedDict()
        self.cached_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskMemory, (self.state,)

    def __contains__(self, task: object) -> bool:
        return task in self.state["tasks"]

    @property
    def tasks(self) -> list[int]:
        return list(self.state["tasks"])

    def view(self, task: int) -> Values:
        """The value of every tensor as `task` reads it."""
        values = self.dense(task)
        for name in self.masked_names():

            def masked(name: str = name) -> Tensor:
                return through_mask(values[name], self.mask(task, name), self.base(name))

            values[name] = self._cached((task, name), masked)
        return values

    def dense(self, task: int) -> Values:
        """As `view`, before the masks."""
        record = self.state["tasks"][task]
        rebuilt = {name: self.rebuild(name, change) for name, change in record["changes"].items()}
        for name in rebuilt.keys() & self.state["shared"].keys():
            rebuilt[name] = rebuilt[name] + self.state["shared"][name]
        return {**self.state["shared"], **record["own"], **rebuilt}

    def base(self, name: str) -> Tensor | None:
        return self.state["origin"][name] if self.state["pretrained"] else None

    def rebuild(self, name: str, change: int) -> Tensor:
        """The tensor after `change`, from the nearest ancestor in the cache."""
        origin = self.state["origin"][name]

        def replay() -> Tensor:
            chain, at = [], change
            while at >= 0 and at not in self._cache:
                chain.append(self.state["changes"][at])
                at = chain[-1]["parent"]
            value = self._cache[at] if at >= 0 else origin if at == ORIGIN else origin.new_zeros(())
            for link in reversed(chain):
                value = value + rounding.unpack(link["packed"], link["shape"]).to(origin)
            return value

        return origin if change == ORIGIN else self._cached(change, replay)

    def add_change(self, parent: int, shape: torch.Size, packed: bytes) -> int:
        if not packed and parent != ZERO:
            return parent
        change = max(self.state["changes"], default=-1) + 1
        empty = rounding.STEP.pack(0) + codec.encode(torch.zeros(shape, dtype=torch.int8)) if not packed else b""
        self.state["changes"][change] = Change(parent=parent, shape=list(shape), packed=packed or empty)
        return change

    def masked_names(self) -> list[str]:
        return list(self.state["masks"][0]["coded"]) if self.state["masks"] else []

    def mask(self, task: int, name: str) -> Tensor:
        group = next(group for group in self.state["masks"] if task in group["tasks"])
        return self._masks(group, name, [task])[0]

    def used(self, name: str, except_by: int | None = None) -> Tensor:
        """The union of the tasks' masks."""
        union = torch.zeros_like(self.state["origin"][name], dtype=torch.bool)
        for group in self.state["masks"]:
            for mask in self._masks(group, name, [task for task in group["tasks"] if task != except_by]):
                union |= mask
        return union

    def store_masks(self, task: int, masks: Values) -> int:
        """Returns the bytes added."""
        groups = self.state["masks"]
        before = stored_bytes(groups)
        group = next((g for g in groups if task in g["tasks"]), None)
        if group is None and (not groups or len(groups[-1]["tasks"]) == codec.TASKS_PER_SYMBOL):
            groups.append(MaskGroup(tasks=[], coded={}))
        group = group or groups[-1]
        others = [other for other in group["tasks"] if other != task]
        coded = {name: codec.encode_masks([*self._masks(group, name, others), mask]) for name, mask in masks.items()}
        group.update(MaskGroup(tasks=[*others, task], coded=coded))
        return stored_bytes(groups) - before

    def store(self, task: int, shared: Values, own: Mapping[str, Tensor], changes: dict[str, int]) -> None:
        """Finish `task`. An own tensor that equals the origin's or the previous task's is not stored again."""
        previous = self.state["tasks"][self.tasks[-1]]["own"] if self.tasks else {}

        def kept(name: str, value: Tensor) -> Tensor:
            known = (values[name] for values in (self.state["origin"], previous) if name in values)
            same = next((k for k in known if k.dtype == value.dtype and torch.equal(k, value)), None)
            return value.detach().clone() if same is None else same

        record = TaskRecord(own={name: kept(name, value) for name, value in own.items()}, changes=changes)
        self.state["shared"] = shared
        self.state["tasks"].pop(task, None)
        self.replace(task, record)

    def replace(self, task: int, record: TaskRecord) -> None:
        """Point `task` at other weights. Changes that any task still builds on stay."""
        self.state["tasks"][task] = record
        live = {change for _, change in self._lineages()}
        self.state["changes"] = {change: link for change, link in self.state["changes"].items() if change in live}
        for key in [key for key in self._cache if key not in live]:
            self.cached_bytes -= self._cache.pop(key).nbytes

    def inference_bytes(self) -> int:
        read = {name for name, change in self._lineages() if change == ORIGIN}
        read.update(self.masked_names() if self.state["pretrained"] else ())
        return stored_bytes({**self.state, "origin": [self.state["origin"][name] for name in read]})

    def check(self, task: int, live: Mapping[str, Tensor]) -> None:
        """Refuse a record that does not fit the tensors `live`, before anything is decoded. Heads may have grown."""
        record = self.state["tasks"][task]
        shapes = {name: list(value.shape) for name, value in {**self.state["shared"], **record["own"]}.items()}
        for name, at in record["changes"].items():
            shapes[name] = self.state["changes"][at]["shape"] if at >= 0 else list(self.state["origin"][name].shape)
        for name, shape in shapes.items():
            if name not in live or len(shape) != live[name].dim() or (shape[:1] > list(live[name].shape[:1])):
                raise StateFileError(f"task {task} has a {name} of shape {tuple(shape)} that this model lacks")
            if shape[1:] != list(live[name].shape[1:]):
                raise StateFileError(f"{name} is {tuple(shape)} there and {tuple(live[name].shape)} here")

    def check_coded_blocks(self) -> None:
        for change, link in self.state["changes"].items():
            parent = self.state["changes"].get(link["parent"], link)
            if not ORIGIN <= link["parent"] < change or parent["shape"] != link["shape"]:
                raise StateFileError(f"change {change} does not follow from its parent")
        for change in {change for _, change in self._lineages() if change >= 0}:
            rounding.unpack(self.state["changes"][change]["packed"], self.state["changes"][change]["shape"])
        for name in self.masked_names():
            self.used(name)

    def _lineages(self) -> Iterator[tuple[str, int]]:
        """Every change that some task reads, and every root, once per tensor name."""
        seen: set[tuple[str, int]] = set()
        for record in self.state["tasks"].values():
            for name, at in record["changes"].items():
                while (name, at) not in seen:
                    seen.add((name, at))
                    yield name, at
                    at = self.state["changes"][at]["parent"] if at >= 0 else at

    def _masks(self, group: MaskGroup, name: str, tasks: list[int]) -> list[Tensor]:
        if not tasks:
            return []
        like, positions = self.state["origin"][name], [group["tasks"].index(task) for task in tasks]
        masks = codec.decode_masks(group["coded"][name], len(group["tasks"]), like.shape, positions)
        return [mask.to(like.device) for mask in masks]

    def _cached(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self._cache:
            self._cache[key] = compute()
            self.cached_bytes += self._cache[key].nbytes
            limit = max(MIN_CACHE_BYTES, CACHED_MODELS * sum(t.nbytes for t in self.state["origin"].values()))
            while self.cached_bytes > limit and len(self._cache) > 1:
                self.cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache.move_to_end(key)
        return self._cache[key]
