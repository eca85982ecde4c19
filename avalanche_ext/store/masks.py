"""Every task's masks, Huffman-coded in groups of up to eight tasks."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor

from avalanche_ext.core import codec
from avalanche_ext.core.batched import on_host
from avalanche_ext.core.tree import Values, stored_bytes


def through_mask(dense: Tensor, mask: Tensor, base: Tensor | None) -> Tensor:
    """`dense` where the mask is set. Elsewhere it is zero, or a pretrained weight's `base`."""
    mask = mask.to(dense.dtype)
    return dense * mask if base is None else torch.lerp(base, dense, mask)


class Group(TypedDict):
    tasks: list[int]
    coded: dict[str, bytes]


@dataclass(frozen=True)
class Masks:
    """Masks are decoded on the CPU. The tasks of a group mask the same weights."""

    shapes: dict[str, list[int]] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    # Handed on from task to task, so that a new one need not decode every earlier mask.
    _unions: Values = field(default_factory=dict, compare=False, repr=False)

    def tree(self) -> dict[str, Any]:
        return {"shapes": self.shapes, "groups": self.groups}

    def nbytes(self) -> int:
        return stored_bytes(self.groups)

    def of(self, task: int, name: str) -> Tensor:
        return self._decode(next(group for group in self.groups if task in group["tasks"]), name, [task])[0]

    def union(self, name: str, except_of: int | None = None) -> Tensor:
        if self._holds(except_of):
            return self._decoded_union(name, except_of)
        if name not in self._unions:
            self._unions[name] = self._decoded_union(name, None)
        return self._unions[name].clone()

    def _holds(self, task: int | None) -> bool:
        return any(task in group["tasks"] for group in self.groups)

    def _decoded_union(self, name: str, except_of: int | None) -> Tensor:
        union = torch.zeros(self.shapes[name], dtype=torch.bool)
        for group in (group for group in self.groups if name in group["coded"]):
            for mask in self._decode(group, name, [task for task in group["tasks"] if task != except_of]):
                union |= mask
        return union

    def with_task(self, task: int, masks: Values) -> "Masks":
        """With `task`'s masks added or replaced."""
        masks = on_host(masks)
        is_misplaced = any(task in group["tasks"] and group["coded"].keys() != masks.keys() for group in self.groups)
        groups = list((self.without(task) if is_misplaced else self).groups)
        at = next((index for index, group in enumerate(groups) if task in group["tasks"]), -1)
        has_room = groups and len(groups[-1]["tasks"]) < codec.TASKS_PER_SYMBOL
        if at < 0 and not (has_room and groups[-1]["coded"].keys() == masks.keys()):
            groups.append(Group(tasks=[], coded={}))
        others = [other for other in groups[at]["tasks"] if other != task]
        coded = {n: codec.encode_masks([*self._decode(groups[at], n, others), m]) for n, m in masks.items()}
        groups[at] = Group(tasks=[*others, task], coded=coded)
        known = {} if self._holds(task) else self._unions
        unions = {name: known[name] | mask for name, mask in masks.items() if name in known}
        return Masks({**self.shapes, **{name: list(mask.shape) for name, mask in masks.items()}}, groups, unions)

    def without(self, task: int) -> "Masks":
        groups = []
        for group in self.groups:
            if task not in group["tasks"]:
                groups.append(group)
            elif others := [other for other in group["tasks"] if other != task]:
                coded = {name: codec.encode_masks(self._decode(group, name, others)) for name in group["coded"]}
                groups.append(Group(tasks=others, coded=coded))
        return Masks({name: self.shapes[name] for group in groups for name in group["coded"]}, groups)

    def _decode(self, group: Group, name: str, tasks: list[int]) -> list[Tensor]:
        if not tasks:
            return []
        positions = [group["tasks"].index(task) for task in tasks]
        return codec.decode_masks(group["coded"][name], len(group["tasks"]), self.shapes[name], positions)
