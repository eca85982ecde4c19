"""A benchmark from users' own datasets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from avalanche.benchmarks.scenarios import CLScenario, benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from torch import Tensor
from torch.utils.data import IterableDataset

from avalanche_ext.datasets.collating import TASK_KEY
from avalanche_ext.errors import InputError


def from_datasets(
    train: Sequence[Any], test: Sequence[Any], collate_fn: Callable[..., Any] | None = None
) -> CLScenario:
    """A task per pair of datasets, labelled from 0. A sample is `(x, y)`, or a dict with `labels` among its keys."""
    if len(train) != len(test) or not len(train):
        raise InputError(
            f"There are {len(train)} training and {len(test)} test datasets. Give a list of each, in pairs."
        )
    for data in (*train, *test):
        if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise InputError(
                f"A {type(data).__name__} cannot be read by index, and the methods draw random samples of each task. "
                "Give a dataset that has a length, such as list(dataset)."
            )
    if any(isinstance(data, Mapping) or (len(data) and isinstance(data[0], Tensor)) for data in (train[0], test[0])):
        raise InputError("These are samples, not datasets. Give lists with a dataset per task, as in [train], [test].")

    def labelled(data: Any, label: int) -> AvalancheDataset:
        labels = DataAttribute(ConstantSequence(label, len(data)), TASK_KEY, use_in_getitem=True)
        return AvalancheDataset([_Copying(data)], data_attributes=[labels], collate_fn=collate_fn)

    streams = {"train": train, "test": test}
    benchmark = benchmark_from_datasets(**{n: list(map(labelled, s, range(len(s)))) for n, s in streams.items()})
    for name in streams:
        for label, experience in enumerate(benchmark.streams[name]):
            experience.task_label, experience.task_labels, experience.benchmark = label, [label], benchmark
    return benchmark


class _Copying:
    """Avalanche writes the task label into a sample that is a dict, and takes no other mapping."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Any:
        sample = self._data[index]
        return dict(sample) if hasattr(sample, "keys") else sample
