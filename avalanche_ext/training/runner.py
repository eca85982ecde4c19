"""Runs a strategy's model on one task's rows of a batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.errors import DivergedError
from avalanche_ext.inspection.calling import ModelCall
from avalanche_ext.inspection.heads import Heads, widen
from avalanche_ext.inspection.nests import Nest, map_tensors, row_count
from avalanche_ext.inspection.tensors import fixed_statistics
from avalanche_ext.training.experiences import by_task, is_label_column, labels_in_samples
from avalanche_ext.training.host import Batch
from avalanche_ext.training.scaling import LossScaling


class ModelRunner:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.heads, self.call, self.device = Heads(model), ModelCall(model), device
        self.autocast_dtype: torch.dtype | None = None
        self.scaling = LossScaling(device)
        self.default_task = 0  # of a batch without labels
        self.has_seen_labels = False
        self.own_loss: Tensor | None = None  # of the last batch, where the model computes it
        self.as_task: int | None = None  # if set, every sample counts as this task's, whatever its label
        self._last_column_is_label, self._single_rows_learn = True, False
        self._known: tuple[object, list[int]] = (None, [])

    def by_task(self, experience: Any) -> dict[int, Any]:
        if self.as_task is not None:
            return {self.as_task: experience}
        return by_task(experience, self.call.is_multi_task or self.has_seen_labels)

    def enter(self, experience: Any, batch_size: int) -> None:
        """The batches that follow come from this experience."""
        mixed = self.call.is_multi_task or self.has_seen_labels
        self.default_task = next(iter(self.by_task(experience)))
        self._last_column_is_label = labels_in_samples(experience, mixed) is not None
        self._single_rows_learn = 1 in (batch_size, len(experience.dataset))

    @contextmanager
    def keeping_place(self) -> Iterator[None]:
        """For an evaluation in the middle of training."""
        place = self.default_task, self._last_column_is_label, self._single_rows_learn
        try:
            yield
        finally:
            self.default_task, self._last_column_is_label, self._single_rows_learn = place

    @contextmanager
    def autocast_in_passes_only(self) -> Iterator[None]:
        """A user's autocast around `train` must not lower projections, nor serve stale casts of stepped weights."""
        kind, before = self.device.type, self.autocast_dtype
        self.autocast_dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else before
        try:
            with torch.autocast(kind, enabled=False):
                yield
        finally:
            self.autocast_dtype = before

    def start_scaling(self, is_ours: bool) -> None:
        """Unless the step is a user's own, or the weights are float16 themselves, which torch's scaler refuses."""
        is_half = any(p.requires_grad and p.dtype == torch.float16 for p in self.heads.model.parameters())
        self.scaling = LossScaling(self.device, self.autocast_dtype if is_ours and not is_half else None)

    def has_labels(self, batch: Batch) -> bool:
        return self._last_column_is_label and len(batch) > 2 and is_label_column(batch[-1])

    def tasks_of(self, batch: Batch) -> list[int]:
        if self.as_task is not None:
            return [self.as_task]
        if self._known[0] is batch[-1]:
            return self._known[1]
        return sorted(set(batch[-1].tolist())) if self.has_labels(batch) else [self.default_task]

    def remember(self, batch: Batch, tasks: list[int]) -> None:
        """Reading labels on a GPU would wait for it."""
        self._known = batch[-1], tasks

    def autocast(self) -> AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype, cache_enabled=False)

    def run(self, model: nn.Module, x: Nest, task: int, labels: Nest = None) -> Nest:
        """Batch norm cannot normalise a single sample by its own statistics."""
        is_single = row_count(x) == 1
        if self.autocast_dtype is None and not is_single:
            return self.call(model, x, task, labels)
        with self.autocast(), fixed_statistics(model) if is_single else nullcontext() as has_statistics:
            outputs = self.call(model, x, task, labels)
        if has_statistics and not self._single_rows_learn:
            # Unnormalised, a stray last row's gradient is far larger than any batch's, and can undo an epoch.
            return map_tensors(outputs, lambda part: part.detach() + 0 * part if part.requires_grad else part)
        return outputs

    def covering(self, outputs: Nest, y: Nest) -> Nest:
        """With a logit for each class of `y`. A test set may hold a class that a growing head never saw."""
        if self.heads.grows and isinstance(outputs, Tensor) and outputs.dim() == 2 and is_label_column(y):
            return widen(outputs, int(y.max()) + 1)
        return outputs


def require_finite(task: int, *tensors: Tensor) -> None:
    if not all(bool(tensor.isfinite().all()) for tensor in tensors):
        raise DivergedError(
            f"Training diverged on task {task}: the loss or a weight is not finite. "
            "Check the data for NaN, or lower the learning rate or the strength of a penalty."
        )
