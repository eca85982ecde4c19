"""Avalanche's `subset` only hides samples. Ours also lets go of each dataset that none of the rest come from."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset, concat_datasets
from avalanche.benchmarks.utils.flat_data import FlatData
from torch.utils.data import ConcatDataset


def detached_subset(dataset: AvalancheDataset, indices: list[int]) -> AvalancheDataset:
    if not indices:
        return concat_datasets([])
    subset = dataset.subset(indices)
    subset._flat_data = _with_only(subset._flat_data, range(len(subset)))
    for attribute in subset._data_attributes.values():  # such as the labels
        values = list(attribute)
        # The second list is never read. Avalanche fails to join a lone one to a later task's constant labels.
        attribute._data = FlatData([values, values[:1]], indices=list(range(len(values))))
    return subset


def _with_only(node: Any, rows: Iterable[int]) -> Any:
    """A copy of a node of Avalanche's tree that has these rows, and only the children that they are read from."""
    rows_by_child: dict[int, list[int]] = defaultdict(list)
    places = []  # each row's child, and its row in that child's copy
    for child, row in map(node._get_idx, rows):
        places.append((child, len(rows_by_child[child]) if isinstance(node._datasets[child], FlatData) else row))
        rows_by_child[child].append(row)
    pruned = copy.copy(node)
    children = ((node._datasets[child], own) for child, own in rows_by_child.items())
    pruned._datasets = [_with_only(child, own) if isinstance(child, FlatData) else child for child, own in children]
    pruned._cumulative_sizes = ConcatDataset.cumsum(pruned._datasets)
    starts = dict(zip(rows_by_child, [0, *pruned._cumulative_sizes], strict=False))
    pruned._indices = [starts[child] + row for child, row in places]
    return pruned
