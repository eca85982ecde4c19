"""The stored weights of all finished tasks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core import codec, rounding
from avalanche_ext.core.tree import Values, stored_bytes
from avalanche_ext.errors import StateFileError
from avalanche_ext.store.cache import Cache
from avalanche_ext.store.encodings import KINDS, Encoding, Exact, Rounded, Shared
from avalanche_ext.store.masks import Masks

Encodings = Mapping[str, Encoding]


@dataclass(frozen=True, eq=False, repr=False)
class Store:
    """A value: every change gives a new store, so a reader never sees half of one, and undoing a change is free."""

    device: torch.device
    tasks: Mapping[int, Encodings] = field(default_factory=dict)  # the task trained last comes last
    shared: Mapping[str, Tensor] = field(default_factory=dict)
    masks: Masks = field(default_factory=Masks)
    cache: Cache = field(default_factory=Cache)
    _identity: object = field(default_factory=object, init=False)

    def __post_init__(self) -> None:
        # The mappings are read-only, so that a part cannot change a finished task by writing to one.
        tasks = {task: _read_only(encodings) for task, encodings in self.tasks.items()}
        vars(self).update(tasks=MappingProxyType(tasks), shared=_read_only(self.shared))

    def __reduce__(self) -> tuple[Any, ...]:
        return Store.from_tree, (self.tree(), self.device)  # Pickle would recurse along chains of changes.

    def __contains__(self, task: object) -> bool:
        return task in self.tasks

    @property
    def labels(self) -> list[int]:
        return list(self.tasks)

    def values(self, task: int) -> Values:
        """Every tensor as `task` reads it. Never write to them."""
        # What two tasks read from one tensor, as they do a frozen weight, takes no more memory for each of them.
        other = next((kept for label, kept in self.tasks.items() if label != task), {})
        common = {id(encoding.value) for encoding in other.values() if isinstance(encoding, Exact)}
        forms = [e.form(self) for e in self.tasks[task].values() if id(getattr(e, "value", None)) not in common]
        self.cache.model_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
        return {name: self.value(encoding) for name, encoding in self.tasks[task].items()}

    def value(self, encoding: Encoding) -> Tensor:
        if isinstance(encoding, Exact | Shared):
            return encoding.rebuild(self)
        # A rounded change is the same in every store. All else depends on this one's shared weights and masks.
        key = encoding if isinstance(encoding, Rounded) else (self._identity, encoding)
        return self.cache.get(key, lambda: encoding.rebuild(self))

    def is_cached(self, encoding: Encoding) -> bool:
        return encoding in self.cache

    def with_task(self, task: int, encodings: Encodings, shared: Values, masks: Masks) -> "Store":
        others = {other: kept for other, kept in self.tasks.items() if other != task}
        return replace(self, tasks={**others, task: encodings}, shared=shared, masks=masks)

    def revised(self, task: int, encodings: Encodings) -> "Store":
        """With some of an earlier task's tensors replaced."""
        return replace(self, tasks={**self.tasks, task: {**self.tasks[task], **encodings}})

    def without(self, task: int) -> "Store":
        others = {other: kept for other, kept in self.tasks.items() if other != task}
        return replace(self, tasks=others, shared=self.shared if others else {}, masks=self.masks.without(task))

    def drop_unused_values(self) -> None:
        """Clear the cache of what only other stores read."""
        read = self._nodes()
        self.cache.keep_only(lambda key: key[0] is self._identity if isinstance(key, tuple) else key in read)

    def nbytes(self) -> int:
        return stored_bytes(self.tree())

    def tree(self) -> dict[str, Any]:
        """As plain data. An encoding is its kind and its fields, in which another encoding is `{"node": index}`."""
        index = self._nodes()

        def written(value: object) -> object:
            return {"node": index[value]} if isinstance(value, Encoding) else value

        return {
            "nodes": [[type(node).__name__, *map(written, vars(node).values())] for node in index],
            "tasks": {task: {name: index[node] for name, node in kept.items()} for task, kept in self.tasks.items()},
            "shared": dict(self.shared),
            "masks": self.masks.tree(),
        }

    @staticmethod
    def from_tree(tree: dict[str, Any], device: torch.device) -> "Store":
        nodes: list[Encoding] = []
        for kind, *fields in tree["nodes"]:
            nodes.append(KINDS[kind](*(nodes[f["node"]] if isinstance(f, dict) else f for f in fields)))
        tasks = {task: {name: nodes[at] for name, at in kept.items()} for task, kept in tree["tasks"].items()}
        return Store(device, tasks, tree["shared"], Masks(tree["masks"]["shapes"], tree["masks"]["groups"]))

    def check_declared_sizes(self) -> None:
        for node in self._nodes():
            if isinstance(node, Rounded) and math.prod(node.shape) > codec.MAX_RATIO * len(node.packed):
                raise StateFileError(f"a coded block is too short for a weight of shape {tuple(node.shape)}")

    def check_coded_blocks(self) -> None:
        """Decode everything once. The tasks' shapes must have been checked, since they bound what is allocated."""
        nodes = self._nodes()
        if any(part.form(self) != node.form(self) for node in nodes for part in node.inputs()):
            raise StateFileError("a change does not follow from its parent")
        for node in nodes:
            if isinstance(node, Rounded):
                rounding.unpack(node.packed, node.shape)
        for name, shape in self.masks.shapes.items():
            if any(kept[name].form(self)[0] != shape for kept in self.tasks.values() if name in kept):
                raise StateFileError(f"the masks of {name} have another shape than the weight")
            self.masks.union(name)

    def _nodes(self) -> dict[Encoding, int]:
        """Every encoding that some task reads, numbered so that each follows its inputs."""
        index: dict[Encoding, int] = {}
        pending = [node for kept in self.tasks.values() for node in kept.values()][::-1]
        while pending:
            if missing := [part for part in pending[-1].inputs() if part not in index]:
                pending += missing
            else:
                index.setdefault(pending.pop(), len(index))
        return index


def _read_only(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    return mapping if isinstance(mapping, MappingProxyType) else MappingProxyType(dict(mapping))
