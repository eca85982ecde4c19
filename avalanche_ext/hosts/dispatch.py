"""Sends each row of a batch through its own task's network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.datasets.experiences import classes
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.errors import InputError
from avalanche_ext.hosts.adapter import AvalancheHost, own_loss
from avalanche_ext.inspection.classes import Classes
from avalanche_ext.inspection.heads import TaskDescription
from avalanche_ext.inspection.nests import Nest, logits_of, map_tensors, merge, take_rows, widen


class Dispatcher:
    """Only the task in progress ever runs on the live model, and only while it trains."""

    def __init__(self, engine: Engine, host: AvalancheHost) -> None:
        self._engine, self.host = engine, host
        self._shown: int | None = None  # the task whose network is `strategy.model` during an evaluation
        self._own_loss: Tensor | None = None  # of the last batch, where the model computes it
        self.step_begins = False

    def forward(self) -> Nest:
        """The outputs for the strategy's current batch."""
        strategy = self.host.strategy
        if self.step_begins and strategy.is_training:  # Only now have all plugins had their turn to change the batch.
            self.step_begins = False
            self._engine.run(Part.before_step)
        batch = strategy.mbatch
        tasks = self.host.labels.of(batch)
        if self._uses_router:
            finished, blind = self._engine.finished, self._without_classes(batch)
            outputs = finished.routed(batch[0], lambda rows, task: self._outputs(take_rows(blind, rows), task))
            outputs = self._for_stream(outputs, finished.shared_classes(), batch[1])
        elif len(tasks) == 1:
            outputs = self._labelled_outputs(batch, tasks[0])
        else:
            rows = [(batch[-1] == task).nonzero().flatten() for task in tasks]
            parts = [self._labelled_outputs(take_rows(batch, own), task) for own, task in zip(rows, tasks, strict=True)]
            outputs = merge(parts, rows)
        if self.host.has_own_loss:
            is_routed = isinstance(outputs, Tensor)
            self._own_loss = nn.functional.nll_loss(outputs, batch[1]) if is_routed else own_loss(outputs)
            outputs = logits_of(outputs)
        return outputs if strategy.is_training else self._engine.runner.pad_logits(outputs, batch[1])

    def criterion(self, compute: Callable[[], Tensor]) -> Tensor | None:
        """The loss of the strategy's current batch. `compute` is Avalanche's own `criterion`."""
        if self.host.has_own_loss:
            return self._own_loss
        strategy = self.host.strategy
        outputs = strategy.mb_output
        try:
            with self.host.runner.autocast():
                if isinstance(outputs, Tensor) and outputs.dim() == 3:
                    logits, y = self.host.targets.for_torchs_loss(outputs, strategy.mb_y)
                    if logits is not outputs:
                        return strategy._criterion(logits, y)
                return compute()
        except (IndexError, RuntimeError):
            self.host.targets.require_outputs_for(strategy.mb_y, outputs)
            raise

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """While an experience of one task is evaluated, `strategy.model` is that task's network."""
        labels, strategy = self.host.labels, self.host.strategy
        tasks = [] if self._uses_router else list(labels.by_task(strategy.experience))
        try:
            with labels.keeping_place(), self._showing(tasks[0]) if len(tasks) == 1 else nullcontext():
                labels.enter(strategy.experience, strategy.eval_mb_size)
                self._shown = tasks[0] if len(tasks) == 1 else None
                yield
        finally:
            self._shown = None

    @property
    def _uses_router(self) -> bool:
        """The router does not know a task in progress yet, so meanwhile that task answers for all."""
        engine = self._engine
        return engine.infers_task and engine.task is None and bool(engine.finished.store.tasks)

    def _outputs(self, batch: Batch, label: int) -> Nest:
        is_training, current = self.host.strategy.is_training, self._engine.task
        if is_training and current is not None and label == current.label:
            return self._engine.forward(batch)
        if label == self._shown:
            return self.host.forward(batch, label)
        if is_training and label not in self._engine.finished:
            raise InputError(f"A training batch holds task {label}, which is neither in progress nor finished.")
        with self._showing(label), torch.no_grad():
            outputs = self.host.forward(batch, label)
        # A replayed sample reads its own task's weights and trains nothing.
        return map_tensors(outputs, lambda part: part.requires_grad_(is_training and part.is_floating_point()))

    def _labelled_outputs(self, batch: Batch, label: int) -> Nest:
        """In evaluation, a task's logits must fit the targets, which need not be its columns."""
        host, task, outlines = self.host, self._engine.task, self._engine.finished.outlines
        if host.strategy.is_training or not host.targets.are_classes(batch[1]):
            return self._outputs(batch, label)
        classes = task.classes if task and task.label == label else getattr(outlines.get(label), "classes", None)
        # Where tasks have heads of their own size, one that is not learnt yet may have more classes than the model.
        may_be_narrow = classes is None and (self._is_from_learn or any(o.classes.labels for o in outlines.values()))
        if not may_be_narrow and not (classes and classes.labels):
            return self._outputs(batch, label)
        outputs = self._for_stream(self._outputs(self._without_classes(batch), label), classes or Classes(), batch[1])
        logits = widen(logits_of(outputs), int(batch[1].max()) + 1) if may_be_narrow else logits_of(outputs)
        if host.has_own_loss:
            return {"loss": nn.functional.cross_entropy(logits, batch[1]), "logits": logits}
        return logits if may_be_narrow else outputs

    def _for_stream(self, outputs: Nest, classes: Classes, y: Nest) -> Nest:
        logits = logits_of(outputs)
        if self._is_from_learn or not classes.labels or logits.dim() != 2 or not self.host.targets.are_classes(y):
            return outputs
        return map_tensors(outputs, lambda part: classes.for_stream(part, y) if part is logits else part)

    def _without_classes(self, batch: Batch) -> Batch:
        """A model that computes its own loss would refuse a class that its head lacks."""
        is_read = self.host.has_own_loss and self.host.targets.are_classes(batch[1])
        return [batch[0], torch.zeros_like(batch[1]), *batch[2:]] if is_read else batch

    @property
    def _is_from_learn(self) -> bool:
        """Such an experience's targets are columns already."""
        return "naming" in vars(self.host.strategy.experience)

    @contextmanager
    def _showing(self, label: int) -> Iterator[None]:
        engine = self._engine
        if engine.task is not None and engine.task.label == label:
            network: Any = nullcontext(engine.heads.copy(label, {}).model.eval())
        elif label in engine.finished:
            network = engine.finished.network(label)
        else:
            network = nullcontext(self._unlearnt(label).eval())
        with network as model, self.host.using(model):
            yield

    def _unlearnt(self, label: int) -> nn.Module:
        """The latest weights, under the head that the task would start with."""
        heads, strategy = self._engine.heads, self.host.strategy
        part = self.host.labels.by_task(strategy.experience).get(label, strategy.experience)
        description = TaskDescription(label, classes(part) if heads.grows else [], part)
        return heads.grown_copy(description, strategy.device, self.host.seed)
