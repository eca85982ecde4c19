"""Turns samples into a batch of inputs, targets and task labels, whatever the user's collator does with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from avalanche_ext.errors import InputError, is_machine_failure
from avalanche_ext.inspection.nests import joined, row_count, take_rows
from avalanche_ext.inspection.targets import SPAN_KEYS, is_id_column

TASK_KEY = "targets_task_labels"  # where Avalanche puts the task label of a sample that is a dict


def as_batch(collated: Any, task: int | None) -> Any:
    """Splits a dict into inputs and targets. One without task labels gets `task`, which is its experience's."""
    if not isinstance(collated, Mapping):
        return collated
    keys = [key for key in ("labels", "label") if key in collated][:1] or [key for key in SPAN_KEYS if key in collated]
    if not keys:
        raise InputError(f"A batch has the keys {', '.join(map(str, collated))}. Put its targets under 'labels'.")
    x = {key: value for key, value in collated.items() if key not in (*keys, TASK_KEY)}
    y = {key: collated[key] for key in keys} if keys[0] in SPAN_KEYS else collated[keys[0]]
    if odd := [key for key, value in x.items() if not isinstance(value, torch.Tensor)]:
        raise InputError(
            f"A batch's {odd[0]!r} is no tensor. Give a collator that makes it one, such as "
            "DataCollatorWithPadding, or remove it from the samples if the model does not read it."
        )
    if TASK_KEY in collated:
        return [x, y, collated[TASK_KEY]]
    return [x, y] if task is None else [x, y, torch.full((row_count(x),), task)]


@dataclass(frozen=True)
class _KeepingTaskLabels:
    """A user's collator knows nothing of the task label that Avalanche adds to each sample, and may drop it."""

    collate_fn: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Any:
        tasks = {int(sample[TASK_KEY] if isinstance(sample, Mapping) else sample[-1]) for sample in samples}
        batch = self.collate_fn(samples)
        last = batch.get(TASK_KEY) if isinstance(batch, Mapping) else batch[-1] if len(batch) > 2 else None
        if is_id_column(last) and set(last.tolist()) == tasks:  # type: ignore[union-attr]
            return batch
        if len(tasks) > 1:
            raise InputError(
                f"A batch mixes the tasks {sorted(tasks)}, and the collator drops the task labels. Have it pass on "
                f"each sample's last item or, if samples are dicts, their {TASK_KEY!r}."
            )
        if isinstance(batch, Mapping):
            rows = row_count({key: value for key, value in batch.items() if key != TASK_KEY})
            return {**batch, TASK_KEY: torch.full((rows,), tasks.pop())}
        # Other whole numbers in the last column, such as lengths, would be read as the labels.
        return [*batch, torch.full((row_count(batch),), tasks.pop())] if is_id_column(last) else batch


def collator_of(dataset: Any) -> Callable[[list[Any]], Any]:
    """The dataset's own collator, made to keep the task labels."""
    has_labels = getattr(getattr(dataset, TASK_KEY, None), "use_in_getitem", False)
    is_safe = dataset.collate_fn is default_collate or isinstance(dataset.collate_fn, _KeepingTaskLabels)
    return _KeepingTaskLabels(dataset.collate_fn) if has_labels and not is_safe else dataset.collate_fn


def collate(dataset: Any, indices: list[int], usual_size: int = 2) -> Any:
    """Collates any number of samples. A collator that refuses that number, as Mixup refuses an odd one, gets them in
    batches of `usual_size`.
    """
    samples, collator = [dataset[index] for index in indices], collator_of(dataset)
    try:
        collated = collator(samples)
    except Exception as error:
        if len(indices) == usual_size or is_machine_failure(error):
            raise
        filled = torch.arange(len(indices) + -len(indices) % usual_size) % len(indices)
        parts = [collate(dataset, [indices[at] for at in rows], usual_size) for rows in filled.split(usual_size)]
        return take_rows(joined([list(part) for part in parts]), slice(len(indices)))
    return as_batch(collated, None)
