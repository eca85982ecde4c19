"""Samples that training never sees, and early stopping on them."""

import math
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.compat.experiences import by_task
from avalanche_ext.compat.heads import widen
from avalanche_ext.core.capture import CHUNK
from avalanche_ext.core.slots import Values
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy, affordable, sample

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 300


class HoldOut(MethodPlugin):
    """Takes `task.held_out` from a validation stream given to `train`, or else out of the training data."""

    def __init__(self, enabled: bool, most_from_training: int = MAX_HELD_OUT) -> None:
        super().__init__()
        self.enabled, self.most_from_training = enabled, most_from_training

    def after_train_dataset_adaptation(self, strategy: Strategy, **kwargs: Any) -> None:
        if not self.enabled:
            return
        dataset, validation = strategy.adapted_dataset, _validation_data(strategy)
        if validation is None:
            count = affordable(dataset, min(self.most_from_training, int(HELD_OUT_SHARE * len(dataset))))
            if count == 0:
                return
            order = torch.randperm(len(dataset)).tolist()
            validation, strategy.adapted_dataset = dataset.subset(order[:count]), dataset.subset(order[count:]).train()
        strategy.task.held_out = sample(validation, MAX_HELD_OUT, strategy.device)


def _validation_data(strategy: Strategy) -> Any:
    position = strategy.experience.logging().current_experience
    matches = [
        (experience.logging().current_experience != position, part.dataset)
        for stream in strategy._eval_streams
        for experience in stream
        if experience.logging().origin_stream.name.lower().startswith("val")
        for label, part in by_task(experience).items()
        if label == strategy.task.label
    ]
    return min(matches, key=lambda match: match[0])[1] if matches else None


def held_out_logits(strategy: Strategy, task: int, values: Values, x: Tensor, y: Tensor) -> Tensor:
    with strategy.showing(task, values) as forward:
        logits = torch.cat([forward(chunk) for chunk in x.split(CHUNK)]).float()
    return widen(logits, int(y.max()) + 1) if strategy.heads.grows else logits


class EarlyStopping(MethodPlugin):
    """Stops after `patience` epochs without a lower held-out loss, and ends on the best epoch's weights."""

    def __init__(self, patience: int | None) -> None:
        super().__init__()
        require(patience is None or patience > 0, "patience", patience, "positive or None")
        self.patience = patience
        self.release()

    def release(self) -> None:
        self._best: Values = {}
        self._best_loss, self._best_epoch = math.inf, 0

    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        task, epoch = strategy.task, strategy.clock.train_exp_epochs
        if self.patience is None or task.held_out is None:
            return
        logits = held_out_logits(strategy, task.label, {}, *task.held_out)
        loss = float(strategy._criterion(logits, task.held_out[1]))
        if loss < self._best_loss:
            self._best, self._best_loss, self._best_epoch = task.slots.snapshot(), loss, epoch
        if epoch - self._best_epoch >= self.patience or epoch == strategy.train_epochs - 1:
            task.slots.assign(self._best)
            strategy.stop_training()
