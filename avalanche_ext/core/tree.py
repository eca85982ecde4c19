"""Stored state is a tree of dicts and lists over tensors, bytes and JSON scalars. Its leaves are never changed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Values = dict[str, Tensor]  # a model's tensors, by name


def map_leaves(tree: Any, change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """A copy with new containers. By default it shares the leaves, which makes it a cheap snapshot."""
    if isinstance(tree, dict):
        return {key: map_leaves(value, change) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(value, change) for value in tree]
    return change(tree)


def stored_bytes(tree: Any) -> int:
    """The size of the tensors and coded blocks. One that several tasks share is stored, and counted, once."""
    return sum(leaf_sizes(tree).values())


def leaf_sizes(tree: Any) -> dict[int, int]:
    """By the identity of each tensor and coded block, its bytes."""
    sizes: dict[int, int] = {}

    def measure(leaf: object) -> None:
        if isinstance(leaf, Tensor | bytes):
            sizes[id(leaf)] = leaf.nbytes if isinstance(leaf, Tensor) else len(leaf)

    map_leaves(tree, measure)
    return sizes
