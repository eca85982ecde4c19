"""A benchmark from users' own datasets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from avalanche.benchmarks.scenarios import CLScenario, benchmark_from_datasets
from torch import Tensor

from avalanche_ext.datasets.plain import Copying, require_indexable, with_task_label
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
        require_indexable(data)
    if any(isinstance(data, Mapping) or (len(data) and isinstance(data[0], Tensor)) for data in (train[0], test[0])):
        raise InputError("These are samples, not datasets. Give lists with a dataset per task, as in [train], [test].")

    streams = {"train": train, "test": test}
    labelled = {
        name: [with_task_label(data, label, collate_fn) for label, data in enumerate(each)]
        for name, each in streams.items()
    }
    benchmark = benchmark_from_datasets(**labelled)
    for name in streams:
        for label, experience in enumerate(benchmark.streams[name]):
            experience.task_label, experience.task_labels, experience.benchmark = label, [label], benchmark
    return benchmark


_Copying = Copying  # the name in the checkpoints of version 0.2
