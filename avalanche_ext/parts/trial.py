"""Measure the model on other weights, without touching it."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from avalanche_ext.core.subspace import InputGram
from avalanche_ext.inspection.capture import collect_grams, layer_features
from avalanche_ext.inspection.heads import joined
from avalanche_ext.inspection.nests import Nest, map_tensors, row_count, take_rows
from avalanche_ext.inspection.tensors import NamedTensors
from avalanche_ext.training.caller import Caller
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
        outputs = self.outputs(batch) if outputs is None else outputs
        with self._caller.using(self.tensors.model), torch.no_grad():
            return float(self._caller.loss(batch, outputs))

    def features(self, layers: Iterable[str], batch: Batch) -> dict[str, Tensor]:
        """Each layer's input, as (samples, features)."""
        found = layer_features(self.tensors, layers, self.run, self._data.split(batch, MAX_BATCH))
        return {layer: features[: row_count(batch)] for layer, features in found.items()}

    def grams(self, names: Collection[str], samples: int) -> dict[str, InputGram]:
        """The Gram matrices of the current task's inputs to the weights `names`."""
        samples = min(samples, len(self._data.dataset))
        return collect_grams(self.tensors, names, self.run, self._data.batches(samples, MAX_GRAM_BATCH), samples)
