"""Learning-rate schedules that start afresh with each task, for any strategy."""

import math
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import avalanche_forward

from avalanche_ext.datasets.batches import read_rows
from avalanche_ext.experiments.settings import Run
from avalanche_ext.hosts.scoring import BestEpoch
from avalanche_ext.inspection.copies import with_values
from avalanche_ext.inspection.heads import unwrapped
from avalanche_ext.inspection.tensors import NamedTensors
from avalanche_ext.methods.stil.early_stopping import hold_out


def schedule_plugins(run: Run) -> list[SupervisedPlugin]:
    if run.schedule == "plateau":
        return [PlateauSchedule(run)]
    return [] if run.schedule == "constant" and not run.warm_up else [FixedSchedule(run)]


def _set_rate(strategy: Any, rate: float) -> None:
    for group in strategy.optimizer.param_groups:
        group["lr"] = rate


def rate_share(run: Run, step: int, steps: int) -> float:
    """The learning rate of a task's `step`, as a share of the highest. It rises linearly during the warm-up."""
    warming = round(run.warm_up * steps)
    if step < warming:
        return (step + 1) / warming
    if run.schedule == "cosine":
        return (1 + math.cos(math.pi * ((step - warming) / max(1, steps - warming)))) / 2
    return run.step_factor ** sum(step >= share * steps for share in run.milestones) if run.schedule == "step" else 1


class FixedSchedule(SupervisedPlugin):
    """Sets the learning rate at each step, by how far the task has come."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        steps = len(strategy.dataloader) * strategy.train_epochs
        _set_rate(strategy, self.run.lr * rate_share(self.run, strategy.clock.train_exp_iterations, steps))

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        _set_rate(strategy, self.run.lr)


class PlateauSchedule(SupervisedPlugin):
    """Holds out part of each task, and divides the rate whenever the loss on it has stopped falling. The task ends
    once the rate is under `min_lr`, or at its last epoch, on the weights with the lowest held-out loss.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.lr, self.min_lr, self.share = run.lr, run.min_lr, run.held_out
        self.patience, self.factor = run.plateau_epochs, run.plateau_factor
        self._reset()

    def _reset(self) -> None:
        self._held_out: list[Any] = []
        self._best, self._rate = BestEpoch(), self.lr

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._reset()
        dataset = strategy.adapted_dataset
        held, rest = hold_out(dataset, max(2, round(self.share * len(dataset))))
        # Even batches, because a last one of a single sample has no statistics of its own.
        batches = torch.arange(len(held)).tensor_split(math.ceil(len(held) / max(strategy.train_mb_size, 4)))
        self._held_out, strategy.adapted_dataset = list(read_rows(held.eval(), batches)), rest.train()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        live = NamedTensors(unwrapped(strategy.model))
        model = with_values(live, {}).model.eval()
        loss = sum(len(batch[0]) * self._loss(strategy, model, batch) for batch in self._held_out)
        if (waited := self._best.epochs_since(loss, live)) and waited % self.patience == 0:
            self._rate /= self.factor
            _set_rate(strategy, self._rate)
        if self._rate < min(self.min_lr, self.lr) or strategy.clock.train_exp_epochs == strategy.train_epochs - 1:
            live.assign(self._best.weights)
            strategy.stop_training()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._reset()
        _set_rate(strategy, self.lr)
        strategy._stop_training = False  # Left set by a stop in the last epoch, it would skip the next task.

    @torch.no_grad()
    def _loss(self, strategy: Any, model: torch.nn.Module, batch: Any) -> float:
        x, y, *_, labels = (part.to(strategy.device) for part in batch)
        return float(strategy._criterion(avalanche_forward(model, x, labels), y))
