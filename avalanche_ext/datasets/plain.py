"""A user's plain dataset as one task, with its labels turned into the columns of the task's logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from avalanche_ext.datasets.collating import TASK_KEY
from avalanche_ext.datasets.experiences import MAX_CLASS_ID
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.serving.finished import Label


def require_indexable(data: Any) -> None:
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            f"A {type(data).__name__} cannot be read by index, and the methods draw random samples of each task. "
            "Give a dataset that has a length, such as list(dataset)."
        )


def with_task_label(data: Any, label: int, collate_fn: Callable[..., Any] | None, classes: Any = None) -> Any:
    """`classes` lists each sample's class, if they are known."""
    attributes = [DataAttribute(ConstantSequence(label, len(data)), TASK_KEY, use_in_getitem=True)]
    attributes += [] if classes is None else [DataAttribute(classes, "targets")]
    kind = AvalancheDataset if classes is None else TaskAwareClassificationDataset  # LwF needs the latter.
    return kind([Copying(data)], data_attributes=attributes, collate_fn=collate_fn)


@dataclass(frozen=True)
class OnPlainSamples:
    """Gives a user's collator the samples as the user's dataset has them, without our task label."""

    collate_fn: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Any:
        are_dicts = isinstance(samples[0], Mapping)
        if len({int(sample[TASK_KEY if are_dicts else -1]) for sample in samples}) > 1:
            return self.collate_fn(samples)  # Under replay, only the collator knows where each sample's row ends up.
        if are_dicts:
            return self.collate_fn([{k: v for k, v in sample.items() if k != TASK_KEY} for sample in samples])
        batch = self.collate_fn([tuple(sample[:-1]) for sample in samples])
        return batch if isinstance(batch, Mapping) else [*batch, torch.full((row_count(batch),), int(samples[0][-1]))]


class Copying:
    """Avalanche writes the task label into a sample that is a dict or a list, and takes no other mapping."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Any:
        sample = self._data[index]
        return dict(sample) if hasattr(sample, "keys") else list(sample) if isinstance(sample, list) else sample


def labels_of(data: Any) -> list[Label] | None:
    """Each sample's label, or None if the targets are not one class per sample."""
    require_indexable(data)
    if isinstance(data, Mapping) or hasattr(data, "iloc") or not len(data) or isinstance(data[0], Tensor | str):
        raise InputError(
            "A task needs a dataset or a list with at least one sample. A sample is (x, y), or a dict with 'labels' "
            "among its keys."
        )
    if _label(data[0]) is None:
        return None
    labels = [_label(data[index]) for index in range(len(data))]
    if odd := [at for at, label in enumerate(labels) if type(label) is not type(labels[0]) or label == ""]:
        raise InputError(
            f"Sample {odd[0]} has the label {_target(data[odd[0]])!r}, and the first has {labels[0]!r}. Give every "
            "sample a label, all as text or all as whole numbers."
        )
    return labels  # type: ignore[return-value]


def extended(known: Sequence[Label], labels: list[Label], ignored: int, as_they_are: bool) -> list[Label]:
    """The `known` classes, and then the new ones among `labels` in sorted order.

    With `as_they_are`, a whole number must stay the number of its column, since the user's own loop reads it so.
    """
    present = set(labels) - {ignored}
    if as_they_are and present and isinstance(labels[0], int):
        low, high = int(min(present)), int(max(present))
        if low < 0 or high > MAX_CLASS_ID or list(known) != list(range(len(known))):
            raise InputError(
                f"In your own loop, whole-number labels are the logits' columns, and {low} to {high} cannot be. Give "
                "the labels as text, and train on the dataset that `learning` returns."
            )
        present = set(range(high + 1))
    classes = [*known, *sorted(present - set(known))]
    if len(classes) < 2:
        raise InputError(f"A task needs at least two classes, and this one has {classes}. Add samples of another.")
    return classes


class Numbered(Dataset):
    """`data`, with the numbers of the logits' columns in place of its labels."""

    def __init__(self, data: Any, labels: list[Label], classes: list[Label]) -> None:
        columns = {label: column for column, label in enumerate(classes)}
        self._data, self.targets = data, [columns.get(label, label) for label in labels]

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Any:
        sample = self._data[index]
        if hasattr(sample, "keys"):
            return {**sample, _key(sample): self.targets[index]}
        return (sample[0], self.targets[index], *sample[2:])


def _key(sample: Any) -> str:
    return "labels" if "labels" in sample else "label"


def _target(sample: Any) -> Any:
    return sample.get(_key(sample)) if hasattr(sample, "keys") else sample[1] if len(sample) > 1 else None


def _label(sample: Any) -> Label | None:
    target = _target(sample)
    target = target.item() if getattr(target, "ndim", None) == 0 else target
    return target if isinstance(target, int | str) else None
