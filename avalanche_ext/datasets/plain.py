"""A user's plain dataset as one task, with its labels turned into the columns of the task's logits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.datasets.collating import TASK_KEY
from avalanche_ext.errors import InputError, refusal_of
from avalanche_ext.inspection.nests import row_count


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
    unread: tuple[str, ...] = ()  # keys that the collator cannot take

    @staticmethod
    def of(collate_fn: Callable[[list[Any]], Any], sample: Any) -> "OnPlainSamples":
        """Tokenized rows often still have their text, which a Trainer drops before it collates."""
        texts = tuple(key for key in sample if isinstance(sample[key], str)) if hasattr(sample, "keys") else ()
        with private_randomness(torch.device("cpu")):
            is_refused = texts and refusal_of(lambda: collate_fn([dict(sample), dict(sample)]))
            return OnPlainSamples(collate_fn, texts if is_refused else ())

    def __call__(self, samples: list[Any]) -> Any:
        are_dicts = isinstance(samples[0], Mapping)
        if self.unread:
            samples = [{k: v for k, v in sample.items() if k not in self.unread} for sample in samples]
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


def labels_of(data: Any) -> list[Any] | None:
    """Each sample's target, if all are text or all are numbers. None if a target is more than one value."""
    require_indexable(data)
    if isinstance(data, Mapping) or hasattr(data, "iloc") or not len(data) or isinstance(data[0], Tensor | str):
        raise InputError(
            "A task needs a dataset or a list with at least one sample. A sample is (x, y), or a dict with 'labels' "
            "among its keys."
        )
    if not isinstance(_target(data[0]), int | float | str | None):
        return None
    labels = [_target(data[index]) for index in range(len(data))]
    kinds = list(map(_kind, labels))
    usual = next(filter(None, kinds), None)
    if odd := [at for at, kind in enumerate(kinds) if kind is None or kind is not usual]:
        others = f", and sample {kinds.index(usual)} has {labels[kinds.index(usual)]!r}" if usual else ""
        raise InputError(
            f"Sample {odd[0]} has the label {labels[odd[0]]!r}{others}. Give every sample a label, all as text or all "
            "as numbers."
        )
    return labels


class Numbered(Dataset):
    """`data`, with the numbers of the logits' columns in place of its labels."""

    def __init__(self, data: Any, targets: list[Any]) -> None:
        self._data, self.targets = data, targets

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
    """As plain Python if it is one value. A sample that has no place for a target gives an empty tuple."""
    target: Any = sample.get(_key(sample), ()) if hasattr(sample, "keys") else sample[1] if len(sample) > 1 else ()
    target = target.item() if getattr(target, "ndim", None) == 0 else target
    return None if type(target).__name__ == "NAType" else target  # pandas' missing value


def _kind(label: object) -> type | None:
    if isinstance(label, str):
        return str if label.strip() else None
    return float if isinstance(label, int | float) and math.isfinite(label) else None
