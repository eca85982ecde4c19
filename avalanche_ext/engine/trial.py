"""The passes that a method runs beside the step's own: on the live model, or on a private copy with other weights."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor, nn

from avalanche_ext.core.subspace import InputGram
from avalanche_ext.engine.host import Batch, Host
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.errors import refusal_of
from avalanche_ext.inspection.capture import collect_grams, layer_features
from avalanche_ext.inspection.nests import Nest, joined, logits_of, map_tensors, row_count, take_rows
from avalanche_ext.inspection.targets import Targets
from avalanche_ext.inspection.tensors import NamedTensors

MAX_BATCH = 100
MAX_GRAM_BATCH = 64


@dataclass(frozen=True)
class Passes:
    """Outputs and losses of one task, computed as the user's strategy computes them.

    A batch may hold inputs alone. A `forward` of the user's then gets the other columns from `example`.
    """

    _host: Host
    _runner: ModelRunner
    task: int
    example: Batch
    _model: nn.Module | None = None  # a copy to run in place of the live model

    def outputs(self, batch: Batch) -> Nest:
        return self._host.forward(batch if self.are_direct else self._completed(batch), self.task, self._model)

    def loss(self, batch: Batch, outputs: Nest) -> Tensor:
        return self._host.loss(self._completed(batch), outputs, self.task, self._model)

    def backward(self, loss: Tensor) -> None:
        """Under float16, the gradients stay multiplied by the loss scale."""
        self._runner.scaling.scaled(loss).backward()

    def unless_overflowed(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Under float16, zeros in place of the gradients if one of them is not finite."""
        return self._runner.scaling.unless_overflowed(gradients)

    def mean_over_processes(self, value: Tensor) -> Tensor:
        """A GPU's backward pass may round differently each time, so what is decided by one must be agreed on."""
        return self._host.mean_over_processes(value)

    def pad_logits(self, outputs: Nest, y: Nest) -> Nest:
        return self._runner.pad_logits(outputs, y)

    @property
    def targets(self) -> Targets:
        return self._host.targets

    @property
    def have_own_loss(self) -> bool:
        return self._host.has_own_loss

    @property
    def are_direct(self) -> bool:
        return self._host.calls_model_directly

    @property
    def read_labels(self) -> bool:
        """Whether the outputs depend on the targets, as those of an encoder-decoder model do."""
        return self._runner.call.reads_labels

    def _completed(self, batch: Batch) -> Batch:
        if len(batch) >= len(self.example):
            return batch
        rows = torch.arange(row_count(batch)) % row_count(self.example)
        return [*batch, *take_rows(self.example[len(batch) :], rows)]


class Trial:
    """A private copy of the model, in evaluation mode and without gradients."""

    def __init__(self, tensors: NamedTensors, passes: Passes, data: TaskData) -> None:
        self.tensors, self._passes, self._data = tensors, replace(passes, _model=tensors.model), data
        tensors.model.eval()

    @torch.no_grad()
    def run(self, batch: Batch) -> Nest:
        """Runs the whole batch in one pass, for its logits and features."""
        if self._passes.have_own_loss and len(batch) > 1 and self._passes.targets.are_classes(batch[1]):
            batch = [batch[0], torch.zeros_like(batch[1]), *batch[2:]]  # Another task's head may lack these classes.
        return self._passes.outputs(batch)

    def outputs(self, batch: Batch) -> Nest:
        """Runs a batch of any size, in parts that fit in memory. The outputs are in full precision."""
        parts = self._data.split(batch, MAX_BATCH)
        outputs = take_rows(joined(list(map(self.run, parts)), list(map(row_count, parts))), slice(row_count(batch)))
        outputs = map_tensors(outputs, lambda t: t.float() if t.dtype in (torch.half, torch.bfloat16) else t)
        return self._passes.pad_logits(outputs, batch[1])

    @torch.no_grad()
    def loss(self, batch: Batch) -> float:
        if self._passes.have_own_loss:  # A language model's logits are too large to join.
            parts = self._data.split(batch, MAX_BATCH)
            losses = [(float(self._passes.loss(part, self._passes.outputs(part))), row_count(part)) for part in parts]
            # A part whose targets are all ignored has no loss.
            return fmean(*zip(*([pair for pair in losses if not math.isnan(pair[0])] or losses), strict=True))
        return float(self._passes.loss(batch, self.outputs(batch)))

    def class_scores(self, batch: Batch) -> Tensor | None:
        """The logits (samples, classes), or None if the batch is no classification problem."""
        logits = logits_of(self.outputs(batch)) if self._passes.targets.are_classes(batch[1]) else None
        return logits if logits is not None and logits.dim() == 2 and logits.shape[1] > 1 else None

    def accepts(self, batch: Batch) -> bool:
        """Whether this network can run on inputs that were meant for another task's."""
        return refusal_of(lambda: self.run(self._data.split(batch, 2)[0])) is None

    def features(self, layers: Iterable[str], batch: Batch) -> dict[str, Tensor]:
        """Each layer's input, as (samples, features)."""
        found = layer_features(self.tensors, layers, self.run, self._data.split(batch, MAX_BATCH))
        return {layer: features[: row_count(batch)] for layer, features in found.items()}

    def grams(self, names: Collection[str], samples: int, raw: Collection[str]) -> Iterator[tuple[str, InputGram]]:
        """The Gram matrices of the current task's inputs to the weights `names`, one at a time to save memory."""
        chosen = torch.randperm(len(self._data.dataset))[:samples]
        return collect_grams(self.tensors, names, self.run, lambda: self._data.batches_of(chosen, MAX_GRAM_BATCH), raw)

    @torch.enable_grad()
    def gradients(self, names: Collection[str], samples: int) -> dict[str, Tensor]:
        weights, rows = [self.tensors[name].requires_grad_() for name in names], 0
        sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        with torch.backends.cudnn.flags(enabled=False):  # Its recurrent layers have no gradient in evaluation mode.
            for batch in self._data.batches(samples, MAX_BATCH, with_gradients=True) if weights else ():
                loss, rows = self._passes.loss(batch, self._passes.outputs(batch)), rows + row_count(batch)
                for total, gradient in zip(
                    sums, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True
                ):
                    total.add_(gradient.nan_to_num(0, 0, 0), alpha=row_count(batch))
        return {name: total / rows for name, total in zip(names, sums, strict=True)}
