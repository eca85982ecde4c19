"""Answers the engine's questions about an Avalanche strategy. No other code of a method reads the strategy."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn

from avalanche_ext.compat.overrides import is_users, original
from avalanche_ext.datasets.experiences import by_task
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.errors import InputError, is_machine_failure
from avalanche_ext.hosts.labels import TaskLabels
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.hosts.preparation import Step, prepared, preparing_steps
from avalanche_ext.hosts.ranks import Ranks
from avalanche_ext.hosts.schedule import restore_schedule, schedule_of
from avalanche_ext.inspection.nests import Nest, logits_of, take_rows, tensors_in
from avalanche_ext.inspection.targets import Targets, is_torch_loss


class AvalancheHost:
    """The `Host` protocol. A `forward` or `criterion` that the user wrote is used in all of our passes too."""

    def __init__(self, strategy: Any, runner: ModelRunner, labels: TaskLabels | None = None) -> None:
        self.runner, self.labels = runner, labels or TaskLabels(runner)
        self.experiences_ended = 0
        self.preparation: list[Step] | None = None  # found anew for each task
        self.follow(strategy)

    def follow(self, strategy: Any) -> None:
        """Loading one of Avalanche's checkpoints moves a strategy's attributes to another object."""
        self.strategy = strategy
        self.calls_model_directly = not is_users(strategy, "forward")
        self._has_users_criterion = is_users(strategy, "criterion")
        self.has_own_loss = strategy._criterion is None and not self._has_users_criterion
        strategy._runner, strategy._task_labels = self.runner, self.labels

    @property
    def seed(self) -> int:
        return self.strategy._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        if isinstance(self.strategy, Loop):
            self.strategy.seed = seed

    @property
    def dataset(self) -> AvalancheDataset:
        return self.strategy.adapted_dataset

    @dataset.setter
    def dataset(self, dataset: AvalancheDataset) -> None:
        self.strategy.adapted_dataset = dataset

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.strategy.optimizer

    @property
    def batch_sizes(self) -> tuple[int, int]:
        return self.strategy.train_mb_size, self.strategy.eval_mb_size

    @property
    def position(self) -> tuple[int, int]:
        return self.strategy.clock.train_exp_iterations, self.strategy.clock.train_exp_epochs

    @cached_property
    def length(self) -> tuple[int, int]:
        return len(self.strategy.dataloader) * self.strategy.train_epochs, self.strategy.train_epochs

    def forget_length(self) -> None:
        """Another plugin may have changed the loader or the number of epochs."""
        vars(self).pop("length", None)

    def start_task(self) -> None:
        self.forget_length()
        self._first_rate = float(self.optimizer.param_groups[0]["lr"])

    @property
    def rate_share(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"]) / self._first_rate if self._first_rate else 1

    @property
    def targets(self) -> Targets:
        return Targets(self.strategy._criterion, self.runner.heads.model)

    def prepared(self, batch: Batch) -> Batch:
        if self.preparation is None:
            self.preparation = preparing_steps(self.strategy, batch)
        return prepared(self.strategy, self.preparation, batch) if self.preparation else batch

    def rows_of(self, task: int) -> Batch | None:
        batch = self.strategy.mbatch
        tasks = self.labels.of(batch)
        if task not in tasks:
            return None
        return batch if len(tasks) == 1 else take_rows(batch, batch[-1] == task)

    def outputs_of(self, task: int) -> Nest:
        batch, outputs = self.strategy.mbatch, self.strategy.mb_output
        return outputs if len(self.labels.of(batch)) == 1 else take_rows(outputs, batch[-1] == task)

    def forward(self, batch: Batch, task: int, model: nn.Module | None = None) -> Nest:
        strategy = self.strategy
        if self.calls_model_directly:
            labels = batch[1] if (self.has_own_loss or self.runner.call.reads_labels) and len(batch) > 1 else None
            outputs = self.runner.run(strategy.model if model is None else model, batch[0], task, labels)
        else:
            with self._presenting(batch, task, model), self.labels.keeping_place():
                self.labels.default, self.labels.forced = task, None if self.labels.forced is None else task
                outputs = original(strategy, "forward")()
        return outputs if self._has_users_criterion else _for_criterion(outputs, strategy._criterion)

    def loss(self, batch: Batch, outputs: Nest, task: int, model: nn.Module | None = None) -> Tensor:
        if self.has_own_loss:
            return own_loss(outputs)
        with self._presenting(batch, task, model):
            self.strategy.mb_output = outputs
            try:
                return self.strategy.criterion()
            except RuntimeError as error:
                if is_machine_failure(error) or self.targets.need_tensors or not self.targets.are_classes(batch[1]):
                    raise
            # A criterion for soft labels gets them from a plugin such as Mixup, which our own passes go without.
            logits = logits_of(outputs)
            soft = nn.functional.one_hot(batch[1], logits.shape[-1]).to(logits.dtype)
            self.strategy.mbatch = [batch[0], soft, *self.strategy.mbatch[2:]]
            return self.strategy.criterion()

    @contextmanager
    def _presenting(self, batch: Batch, task: int, model: nn.Module | None) -> Iterator[None]:
        """A strategy's `forward` and `criterion` take no arguments, so they must find ours in its attributes."""
        strategy = self.strategy
        kept = strategy.mbatch, strategy.mb_output
        strategy.mbatch = [*batch[:-1], torch.full_like(batch[-1], task)] if self.labels.are_in(batch) else batch
        try:
            if model is None:
                yield
            else:
                with self.using(model):
                    yield
        finally:
            strategy.mbatch, strategy.mb_output = kept

    @contextmanager
    def using(self, model: nn.Module) -> Iterator[None]:
        """Makes a copy the strategy's model. Layers that a subclass holds in attributes of its own follow."""
        attributes, live = vars(self.strategy), self.runner.heads.model
        kept = {key: value for key, value in attributes.items() if isinstance(value, nn.Module) and key != "_criterion"}
        names = {id(module): name for name, module in live.named_modules()} if len(kept) > 1 else {}
        layers = dict(model.named_modules()) if names else {}
        attributes.update({key: layers.get(names.get(id(value), "?"), value) for key, value in kept.items()})
        attributes["model"] = model
        try:
            yield
        finally:
            attributes.update(kept)

    def validation_data(self, task: int | None) -> AvalancheDataset | None:
        """The task's part of a stream named `val…` among those that `train` was given to evaluate."""
        position = self.strategy.experience.logging().current_experience
        matches = [
            (experience.logging().current_experience != position, part.dataset)
            for stream in self.strategy._eval_streams
            for experience in stream
            if experience.logging().origin_stream.name.lower().startswith("val")
            for label, part in (by_task(experience) if task is not None else {None: experience}).items()
            if label == task and (label is not None or experience.logging().current_experience == position)
        ]
        return min(matches, key=lambda match: match[0])[1].eval() if matches else None

    def stop(self) -> None:
        self.strategy.stop_training()

    def schedule(self) -> dict[str, Any]:
        schedule = schedule_of(self.strategy)
        # In a plugin's after_training_exp, the clock has not counted the experience yet.
        schedule["clock"]["train_exp_counter"] = max(self.strategy.clock.train_exp_counter, self.experiences_ended)
        return schedule

    def restore_schedule(self, schedule: dict[str, Any]) -> None:
        restore_schedule(self.strategy, schedule)
        self.experiences_ended = 0

    def mean_over_processes(self, value: Tensor) -> Tensor:
        return Ranks(self.strategy.model).mean(value)

    def require_same_on_all_processes(self, moment: str, tensors: Iterable[Tensor]) -> None:
        Ranks(self.strategy.model).require_equal(moment, tensors)


def _for_criterion(outputs: Nest, criterion: object) -> Nest:
    """Torch's losses get the logits alone, and so does any criterion of a Hugging Face model's outputs. With no
    criterion, the model's own loss comes along.
    """
    if criterion is None:
        named = outputs.get("loss") if isinstance(outputs, Mapping) else None
        loss = next((tensor for tensor in tensors_in([named, outputs]) if not tensor.dim()), None)
        return {"loss": loss, "logits": logits_of(outputs)}
    if isinstance(outputs, Tensor):
        return outputs
    return logits_of(outputs) if is_torch_loss(criterion) or hasattr(outputs, "to_tuple") else outputs


def own_loss(outputs: Mapping[str, Tensor | None]) -> Tensor:
    if (loss := outputs["loss"]) is None:
        raise InputError("With criterion=None the model must return its loss when given `labels`. Pass a criterion.")
    return loss
