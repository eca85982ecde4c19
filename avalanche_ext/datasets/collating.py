"""A batch is inputs, targets and task labels, also where a collator gives one dict of all three."""

from collections.abc import Mapping
from typing import Any

import torch

from avalanche_ext.errors import InputError
from avalanche_ext.inspection.nests import row_count

TASK_KEY = "targets_task_labels"  # where Avalanche puts the task label of a sample that is a dict


def as_batch(collated: Any) -> Any:
    if not isinstance(collated, Mapping):
        return collated
    target = next((key for key in ("labels", "label") if key in collated), None)
    if target is None:
        raise InputError(f"A batch has the keys {', '.join(map(str, collated))}. Put its targets under 'labels'.")
    x, y = {key: value for key, value in collated.items() if key not in (target, TASK_KEY)}, collated[target]
    if odd := [key for key, value in x.items() if not isinstance(value, torch.Tensor)]:
        raise InputError(
            f"A batch's {odd[0]!r} is no tensor. Give a collator that makes it one, such as "
            "DataCollatorWithPadding, or remove it from the samples if the model does not read it."
        )
    return [x, y, collated.get(TASK_KEY, torch.zeros(row_count(y), dtype=torch.long))]


def collate(dataset: Any, indices: list[int]) -> Any:
    return as_batch(dataset.collate_fn([dataset[index] for index in indices]))
