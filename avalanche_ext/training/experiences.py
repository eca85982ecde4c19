"""Task labels and classes of any experience.

Validation streams and `benchmark_from_datasets` lose `task_labels`, and datasets may have no `targets`, so both are
read from the data.
"""

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.benchmarks.scenarios import DatasetExperience
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_ext.errors import InputError
from avalanche_ext.training.batches import attribute_values, read


def as_list(experiences: Any) -> list[Any]:
    return list(experiences) if isinstance(experiences, Iterable) else [experiences]


def is_label_column(column: object) -> bool:
    return isinstance(column, Tensor) and column.dim() == 1 and not column.is_floating_point()


def sample_labels(experience: Any) -> Tensor:
    """Each sample's task label. Avalanche's convention for "none" is 0."""
    dataset = experience.dataset
    if not len(dataset):
        raise InputError(f"Experience {experience.logging().current_experience} is empty. Leave it out of the stream.")
    if hasattr(dataset, "targets_task_labels"):
        return attribute_values(dataset.targets_task_labels)
    first = dataset.collate_fn([dataset[0]])
    if len(first) > 2 and is_label_column(first[-1]):
        return _column(dataset, -1)
    return torch.full((len(dataset),), int(next(iter(getattr(experience, "task_labels", [0])))))


def task_labels(experience: Any) -> list[int]:
    return sample_labels(experience).unique().tolist()


def classes(experience: Any) -> list[int]:
    dataset = experience.dataset
    targets = attribute_values(dataset.targets) if hasattr(dataset, "targets") else _column(dataset, 1)
    return targets.unique().tolist()


def by_task(experience: Any) -> dict[int, Any]:
    """The experience itself if it has one task label, else one experience per label."""
    labels = sample_labels(experience)
    present = labels.unique().tolist()
    if len(present) == 1:
        return {present[0]: experience}
    return {label: part_of(experience, labels == label, label) for label in present}


def of_task(dataset: AvalancheDataset, task: int) -> AvalancheDataset:
    """Without other tasks' samples, which a strategy such as Cumulative adds."""
    if not hasattr(dataset, "targets_task_labels"):
        return dataset
    own = attribute_values(dataset.targets_task_labels) == task
    return dataset if own.all() else dataset.subset(own.nonzero().flatten().tolist())


def part_of(experience: Any, chosen: Tensor, label: int) -> DatasetExperience:
    whole = experience.logging()
    subset = experience.dataset.subset(chosen.nonzero().flatten().tolist())
    part = DatasetExperience(dataset=subset, current_experience=whole.current_experience)
    part.origin_stream, part.task_label, part.task_labels = whole.origin_stream, label, [label]
    return part


def _column(dataset: AvalancheDataset, index: int) -> Tensor:
    return torch.cat([batch[index].flatten() for batch in read(dataset.eval(), torch.arange(len(dataset)), 256)])
