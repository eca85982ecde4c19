"""Runs a model on one task's rows of a batch, in the precision that the user chose."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.core.batched import as_numbers
from avalanche_ext.engine.scaling import LossScaling
from avalanche_ext.errors import DivergedError
from avalanche_ext.inspection.calling import ModelCall
from avalanche_ext.inspection.heads import Heads
from avalanche_ext.inspection.nests import Nest, map_tensors, row_count, widen
from avalanche_ext.inspection.targets import is_id_column
from avalanche_ext.inspection.tensors import fixed_statistics


class ModelRunner:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.heads, self.call, self.device = Heads(model), ModelCall(model), device
        self.autocast_dtype: torch.dtype | None = None
        self.scaling = LossScaling(device)
        self.single_rows_learn = False  # true where every batch has a single row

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

    def __getstate__(self) -> dict[str, Any]:
        """The precision belongs to the call in progress. A resumed run would otherwise keep it for evaluation."""
        return vars(self) | {"autocast_dtype": None}

    def autocast(self) -> AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype, cache_enabled=False)

    def start_scaling(self, has_users_step: bool) -> None:
        """The loss is not scaled under a user's own optimizer step, nor for float16 weights, which torch refuses."""
        is_half = any(p.requires_grad and p.dtype == torch.float16 for p in self.heads.model.parameters())
        self.scaling = LossScaling(self.device, None if has_users_step or is_half else self.autocast_dtype)

    def run(self, model: nn.Module, x: Nest, task: int, labels: Nest = None) -> Nest:
        """Batch norm cannot normalise a single sample by its own statistics, so that one gets the running ones."""
        is_single = row_count(x) == 1
        if self.autocast_dtype is None and not is_single:
            return self.call(model, x, task, labels)
        with self.autocast(), fixed_statistics(model) if is_single else nullcontext() as has_statistics:
            outputs = self.call(model, x, task, labels)
        if has_statistics and not self.single_rows_learn:
            # Unnormalised, a stray last row's gradient is far larger than any batch's, and can undo an epoch.
            return map_tensors(outputs, lambda part: part.detach() + 0 * part if part.requires_grad else part)
        return outputs

    def pad_logits(self, outputs: Nest, y: Nest) -> Nest:
        """Gives every class of `y` a logit. A test set may hold a class that a growing head never saw."""
        if self.heads.grows and isinstance(outputs, Tensor) and outputs.dim() == 2 and is_id_column(y):
            return widen(outputs, int(y.max()) + 1)
        return outputs


def require_finite(task: int, *tensors: Tensor) -> None:
    if not all(as_numbers([tensor.isfinite().all() for tensor in tensors])):
        raise DivergedError(
            f"Training diverged on task {task}: the loss or a weight is not finite. "
            "Check the data for NaN, or lower the learning rate or the strength of a penalty."
        )
