"""Measure the model on other weights, without touching it."""

from collections.abc import Collection, Iterable
from statistics import fmean

import torch
from torch import Tensor

from avalanche_ext.core.subspace import InputGram
from avalanche_ext.inspection.capture import collect_grams, layer_features
from avalanche_ext.inspection.heads import joined
from avalanche_ext.inspection.nests import Nest, logits_of, map_tensors, row_count, take_rows
from avalanche_ext.inspection.tensors import NamedTensors
from avalanche_ext.training.caller import Caller
from avalanche_ext.training.experiences import is_label_column
from avalanche_ext.training.host import Batch
from avalanche_ext.training.samples import TaskData

MAX_BATCH = 100
MAX_GRAM_BATCH = 64


class Trial:
    """A private copy of the model, in evaluation mode and without gradients."""

    def __init__(self, tensors: NamedTensors, caller: Caller, data: TaskData) -> None:
        self.tensors, self._caller, self._data = tensors, caller, data
        tensors.model.eval()

    def run(self, batch: Batch) -> Nest:
        """One pass, whatever the batch's size."""
        with self._caller.using(self.tensors.model), torch.no_grad():
            return self._caller.outputs(batch)

    def outputs(self, batch: Batch) -> Nest:
        """Of inputs and targets of any number."""
        parts = self._data.split(batch, MAX_BATCH)
        outputs = take_rows(joined(list(map(self.run, parts)), list(map(row_count, parts))), slice(row_count(batch)))
        outputs = map_tensors(outputs, lambda t: t.float() if t.dtype in (torch.half, torch.bfloat16) else t)
        return self._caller.runner.covering(outputs, batch[1])

    def loss(self, batch: Batch, outputs: Nest = None) -> float:
        if outputs is None and self._caller.has_own_loss:  # A language model's logits are too large to join.
            parts = self._data.split(batch, MAX_BATCH)
            return fmean([self.loss(part, self.run(part)) for part in parts], list(map(row_count, parts)))
        outputs = self.outputs(batch) if outputs is None else outputs
        with self._caller.using(self.tensors.model), torch.no_grad():
            return float(self._caller.loss(batch, outputs))

    def class_scores(self, batch: Batch) -> Tensor | None:
        """The logits, if the batch has one class per row and they have a column per class."""
        logits = logits_of(self.outputs(batch)) if is_label_column(batch[1]) else None
        return logits if logits is not None and logits.dim() == 2 and logits.shape[1] > 1 else None

    def features(self, layers: Iterable[str], batch: Batch) -> dict[str, Tensor]:
        """Each layer's input, as (samples, features)."""
        found = layer_features(self.tensors, layers, self.run, self._data.split(batch, MAX_BATCH))
        return {layer: features[: row_count(batch)] for layer, features in found.items()}

    def grams(self, names: Collection[str], samples: int) -> dict[str, InputGram]:
        """The Gram matrices of the current task's inputs to the weights `names`."""
        samples = min(samples, len(self._data.dataset))
        return collect_grams(self.tensors, names, self.run, self._data.batches(samples, MAX_GRAM_BATCH), samples)
