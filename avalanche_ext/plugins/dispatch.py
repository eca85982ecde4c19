"""Send each row of a batch through its own task's network."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from avalanche_ext.errors import InputError
from avalanche_ext.inspection.heads import TaskDescription, merge
from avalanche_ext.inspection.nests import Nest, logits_of, map_tensors, take_rows, to_device
from avalanche_ext.plugins.learner import Learner
from avalanche_ext.training.caller import Caller, has_plain_criterion
from avalanche_ext.training.collating import as_batch
from avalanche_ext.training.experiences import classes
from avalanche_ext.training.host import Batch
from avalanche_ext.training.outputs import loss_of


class Dispatcher:
    """Only the task in progress ever runs on the live model, and only while it trains."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._shown: Caller | None = None

    def forward(self, _: Callable[[], Nest]) -> Nest:
        strategy, runner = self._learner.strategy, self._learner.runner
        batch = strategy.mbatch
        tasks = runner.tasks_of(batch)
        if self._infers_task:
            outputs = self._learner.finished.routed(batch[0], lambda rows, t: self._outputs(take_rows(batch, rows), t))
        elif len(tasks) == 1:
            outputs = self._outputs(batch, tasks[0])
        else:
            rows = [(batch[-1] == task).nonzero().flatten() for task in tasks]
            outputs = merge([self._outputs(take_rows(batch, own), t) for own, t in zip(rows, tasks, strict=True)], rows)
        if strategy._criterion is None and has_plain_criterion(strategy):
            is_routed = isinstance(outputs, torch.Tensor)
            runner.own_loss = torch.nn.functional.nll_loss(outputs, batch[1]) if is_routed else loss_of(outputs)
            outputs = logits_of(outputs)
        return outputs if strategy.is_training else runner.covering(outputs, batch[1])

    def criterion(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        strategy = self._learner.strategy
        is_own = strategy._criterion is None and has_plain_criterion(strategy)
        return self._learner.runner.own_loss if is_own else compute()

    def backward(self, backward: Callable[[], None]) -> None:
        """Avalanche's own scales no loss. One that a user wrote stays as it is."""
        strategy, scaling = self._learner.strategy, self._learner.runner.scaling
        if not scaling.is_on or not backward.__module__.startswith("avalanche."):
            backward()
            return
        scaling.backward(strategy.loss, strategy.retain_graph)
        scaling.unscale(strategy.optimizer)

    def optimizer_step(self, step: Callable[[], None]) -> None:
        self._learner.runner.scaling.step(self._learner.strategy.optimizer, step)

    def unpack_minibatch(self, unpack: Callable[[], None]) -> None:
        """Avalanche's own can move only a list of tensors."""
        strategy = self._learner.strategy
        if isinstance(strategy.mbatch, Mapping) or not all(hasattr(column, "to") for column in strategy.mbatch):
            strategy.mbatch = to_device(list(as_batch(strategy.mbatch)), strategy.device)
        else:
            unpack()

    def evaluate_experience(self, evaluate: Callable[..., None], **kwargs: Any) -> None:
        """While an experience of one task is evaluated, `strategy.model` is that task's network."""
        runner, strategy = self._learner.runner, self._learner.strategy
        labels = [] if self._infers_task else list(runner.by_task(strategy.experience))
        try:
            with runner.keeping_place(), self._showing(labels[0]) if len(labels) == 1 else nullcontext() as self._shown:
                runner.enter(strategy.experience, strategy.eval_mb_size)
                evaluate(**kwargs)
        finally:
            self._shown = None

    @property
    def _infers_task(self) -> bool:
        """The router does not know a task in progress yet, so meanwhile that task answers for all."""
        learner = self._learner
        return learner.runner.as_task is not None and learner.task is None and bool(learner.finished.store.tasks)

    def _outputs(self, batch: Batch, label: int) -> Nest:
        is_training, current = self._learner.strategy.is_training, self._learner.task
        if is_training and current is not None and label == current.label:
            return current.caller.outputs(batch)
        if self._shown is not None and label == self._shown.task:
            return self._shown.outputs(batch)
        if is_training and label not in self._learner.finished:
            raise InputError(f"A training batch holds task {label}, which is neither in progress nor finished.")
        with self._showing(label) as caller, torch.no_grad():
            outputs = caller.outputs(batch)
        # A replayed sample reads its own task's weights and trains nothing.
        return map_tensors(outputs, lambda part: part.requires_grad_(is_training and part.is_floating_point()))

    @contextmanager
    def _showing(self, label: int) -> Iterator[Caller]:
        learner, strategy = self._learner, self._learner.strategy
        caller = Caller(strategy, learner.runner, label)
        if learner.task is not None and learner.task.label == label:
            network: Any = nullcontext(learner.heads.copy(label, {}).model.eval())
        elif label in learner.finished:
            network = learner.finished.network(label)
        else:
            network = nullcontext(self._unlearnt(label).eval())
        with network as model, caller.using(model):
            yield caller

    def _unlearnt(self, label: int) -> torch.nn.Module:
        """The latest weights, under the head that the task would start with."""
        learner = self._learner
        part = learner.runner.by_task(learner.strategy.experience).get(label, learner.strategy.experience)
        description = TaskDescription(label, classes(part) if learner.heads.grows else [], part)
        return learner.heads.grown_copy(description, learner.strategy.device, learner.seed)
