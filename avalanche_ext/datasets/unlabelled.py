"""Samples of which only the inputs count, in any form that a user has them: `x`, `(x,)`, `(x, y)` or a dict."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch.utils.data import default_collate

from avalanche_ext.datasets.collating import TASK_KEY, as_batch
from avalanche_ext.datasets.plain import OnPlainSamples, require_indexable, with_task_label
from avalanche_ext.errors import InputError, is_machine_failure
from avalanche_ext.inspection.nests import row_count, tensors_in
from avalanche_ext.inspection.targets import SPAN_KEYS

_TARGET_KEYS = ("labels", "label", *SPAN_KEYS, TASK_KEY)


def without_targets(data: Any, task: int, collate_fn: Callable[..., Any] | None, keeps_labels: bool) -> Any:
    """A dataset whose batches have None for their targets. An encoder-decoder model `keeps_labels`."""
    require_indexable(data)
    if isinstance(data, Mapping | str) or hasattr(data, "iloc") or not len(data):
        raise InputError("There must be a dataset or a list with at least one sample: an input, (x, y), or a dict.")
    data = data.eval() if isinstance(data, AvalancheDataset) else data
    collator = _Inputs(data, collate_fn, keeps_labels)
    return with_task_label([(index,) for index in range(len(data))], task, collator)


class _Inputs:
    """Collates the samples whose indices it is given."""

    def __init__(self, data: Any, collate_fn: Callable[..., Any] | None, keeps_labels: bool) -> None:
        self._data, self._collate_fn, self._keeps_labels = data, collate_fn or default_collate, keeps_labels
        self._unread = OnPlainSamples.of(self._collate_fn, data[0]).unread
        self._unread += () if collate_fn else _TARGET_KEYS[keeps_labels:]

    def __call__(self, indices: list[Any]) -> list[Any]:
        samples = [self._data[index] for index, _ in indices]
        if hasattr(samples[0], "keys"):
            samples = [{key: sample[key] for key in sample if key not in self._unread} for sample in samples]
        try:
            batch = self._collate_fn(samples)
        except Exception as error:
            if is_machine_failure(error) or self._collate_fn is not default_collate:
                raise
            raise InputError(f"The samples do not make a batch ({error}). Give a collate_fn that makes one.") from error
        x, y = batch[0] if isinstance(samples[0], list | tuple) and isinstance(batch, list | tuple) else batch, None
        if isinstance(x, Mapping):
            y = x.get("labels") if self._keeps_labels else None
            if self._keeps_labels and y is None and "decoder_input_ids" not in x:
                raise InputError("An encoder-decoder model needs `labels` in its old samples, such as its own answers.")
            x = as_batch({key: x[key] for key in x if key not in _TARGET_KEYS} | {"labels": None}, None)[0]
        if not any(tensor.dim() for tensor in tensors_in(x)):
            raise InputError(f"A sample such as {samples[0]!r:.60} is no tensor. Give a collate_fn that makes it one.")
        return [x, y, torch.full((row_count(x),), int(indices[0][-1]))]
