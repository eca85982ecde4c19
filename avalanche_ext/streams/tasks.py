"""Images in memory, and lists of tasks as Avalanche benchmarks."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from avalanche.benchmarks.scenarios import CLScenario, benchmark_from_datasets
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.classification_dataset import TaskAwareSupervisedClassificationDataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from torch import Tensor

from avalanche_ext.datasets.batches import WholeBatchDataset, permute_pixels
from avalanche_ext.errors import InputError


@dataclass(eq=False)
class Images(WholeBatchDataset):
    """`x` (n, channels, height, width) stays in its stored type, and is normalised as it is read."""

    x: Tensor
    y: Tensor
    mean: float | Tensor = 0.0
    std: float | Tensor = 1.0
    permutation: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    def fetch(self, indices: Tensor) -> list[Tensor]:
        x = self.x.index_select(0, indices)
        if self.permutation is not None:
            x = permute_pixels(self.permutation, x)
        return [x.float().sub_(self.mean).div_(self.std), self.y[indices]]

    def checksum(self) -> int:
        return zlib.crc32(self.x.contiguous().numpy().data, zlib.crc32(self.y.contiguous().numpy().data))

    def select(self, chosen: Tensor) -> Self:
        return replace(self, x=self.x[chosen], y=self.y[chosen])

    def of_classes(self, classes: Tensor) -> Self:
        part = self.select(torch.isin(self.y, classes))
        return replace(part, y=torch.searchsorted(classes.sort().values, part.y))

    def resized(self, channels: int, size: int, by_padding: bool = False) -> Self:
        x = F.pad(self.x, [(size - self.x.shape[-1]) // 2] * 4) if by_padding else self.x
        if x.shape[-2:] != (size, size):
            x = F.interpolate(x, size, mode="bilinear", antialias=True)
        return replace(self, x=x.expand(-1, channels, -1, -1))


class Task(NamedTuple):
    train: Any
    test: Any
    valid: Any = None
    augment: Callable[[Tensor], Tensor] | None = None  # applied to each training sample, and only in training


def normalised(train: Images, test: Images) -> Task:
    """Scale both parts by the training pixels' mean and deviation."""
    pixels = train.x[:: max(1, len(train) // 2000)].float()
    mean, std = float(pixels.mean()), float(pixels.std()) or 1.0
    return Task(replace(train, mean=mean, std=std), replace(test, mean=mean, std=std))


def normalised_by_channel(task: Task) -> Task:
    std, mean = torch.std_mean(task.train.x[:: max(1, len(task.train) // 2000)].float(), dim=(0, 2, 3), keepdim=True)
    return Task(*(replace(part, mean=mean, std=std.where(std > 0, 1)) for part in (task.train, task.test)))


def permuted(task: Task, generator: torch.Generator) -> Task:
    permutation = torch.randperm(task.train.x[0].numel(), generator=generator)
    return Task(replace(task.train, permutation=permutation), replace(task.test, permutation=permutation))


def by_classes(whole: Task, groups: Iterable[Tensor]) -> list[Task]:
    return [Task(whole.train.of_classes(group), whole.test.of_classes(group)) for group in groups]


def first(tasks: Sequence[Any], count: int | None) -> Sequence[Any]:
    if count is not None and not 1 <= count <= len(tasks):
        raise InputError(f"This stream has {len(tasks)} tasks, so it cannot give {count}. Ask for 1 to {len(tasks)}.")
    return tasks[:count]


def make_benchmark(tasks: Sequence[Task], task_labels: bool = True) -> CLScenario:
    """Without `task_labels`, every experience has label 0. `benchmark.parts` keeps the tasks."""
    streams = {"train": [task.train for task in tasks], "test": [task.test for task in tasks]}
    if all(task.valid is not None for task in tasks):
        streams["valid"] = [task.valid for task in tasks]
    for name, parts in streams.items():
        if empty := [index for index, part in enumerate(parts) if not len(part)]:
            raise InputError(f"Task {empty[0]} has no {name} samples. Check that the data holds all its classes.")
    labels = [index * task_labels for index in range(len(tasks))]
    datasets = {name: list(map(_labelled, parts, labels)) for name, parts in streams.items()}
    for index, task in enumerate(tasks):
        if task.augment is not None:
            datasets["train"][index] = datasets["train"][index].replace_current_transform_group((task.augment, None))
    benchmark = benchmark_from_datasets(**datasets)
    for name, parts in streams.items():
        for experience, part, label in zip(benchmark.streams[name], parts, labels, strict=True):
            experience.task_label, experience.task_labels, experience.benchmark = label, [label], benchmark
            experience.classes_in_this_experience = part.y.unique().tolist()
    benchmark.parts = list(tasks)
    return benchmark


def _labelled(data: Any, label: int) -> TaskAwareSupervisedClassificationDataset:
    labels = DataAttribute(ConstantSequence(label, len(data)), "targets_task_labels", use_in_getitem=True)
    return TaskAwareSupervisedClassificationDataset([data], data_attributes=[DataAttribute(data.y, "targets"), labels])
