"""The same tasks without task labels, under class ids that hold across the stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.datasets.batches import WholeBatchDataset
from avalanche_ext.streams.tasks import Task


def with_stream_ids(tasks: Sequence[Task], are_new: bool) -> list[Task]:
    """Folders of one name are one class. Otherwise each task's classes `are_new`, or the same as every other's.

    Where classes are to be new, names that all tasks have alike, or that only count each task's classes, are local.
    """
    names = [getattr(task.train, "classes", []) for task in tasks]
    ids = {name: index for index, name in enumerate(dict.fromkeys(name for own in names for name in own))}
    are_counted = any(all(set(own) == set(map(str, range(at, at + len(own)))) for own in names) for at in (0, 1))
    are_local = are_new and (are_counted or all(len(own) == len(ids) for own in names))
    if all(names) and len(ids) < sum(map(len, names)) and not are_local:
        tables = [torch.tensor([ids[name] for name in own]) for own in names]
    elif are_new:
        counts = [1 + max(int(part.y.max()) for part in task[:3] if part is not None) for task in tasks]
        tables = [torch.arange(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
    else:
        return list(tasks)
    return [
        Task(*(part and _Renamed(part, table) for part in task[:3]), augment=task.augment)  # type: ignore[misc, arg-type]
        for task, table in zip(tasks, tables, strict=True)
    ]


@dataclass(eq=False)
class _Renamed(WholeBatchDataset):
    data: Any
    ids: Tensor

    def __len__(self) -> int:
        return len(self.data)

    @property
    def y(self) -> Tensor:
        return self.ids[self.data.y]

    def fetch(self, indices: Tensor) -> list[Tensor]:
        x, y = self.data.fetch(indices)
        return [x, self.ids[y]]
