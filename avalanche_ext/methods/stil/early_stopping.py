"""Samples that training never sees, and early stopping on them."""

import math

import torch

from avalanche_ext.core.tree import Values
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.task import CurrentTask

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 300


class HoldOut(Part):
    """Takes `batch` from a validation stream given to `train`, or else out of the training data."""

    def __init__(self, most_from_training: int = MAX_HELD_OUT, least: int = 1) -> None:
        self.most_from_training, self.least = most_from_training, least

    def release(self) -> None:
        self.batch: Batch | None = None

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return None  # The parts that read it say what is lost.

    def choose_data(self, data: TaskData) -> None:
        dataset, validation = data.dataset, data.validation()
        if validation is None:
            count = data.affordable(min(self.most_from_training, int(HELD_OUT_SHARE * len(dataset))))
            if count < self.least:
                return
            order = torch.randperm(len(dataset)).tolist()
            validation = dataset.subset(order[:count])
            data.train_on(dataset.subset(order[count:]))
        self.batch = data.labelled_sample(MAX_HELD_OUT, validation)


class EarlyStopping(Part):
    """Stops after `patience` epochs without a lower held-out loss, and ends on the best epoch's weights."""

    def __init__(self, held_out: HoldOut, patience: int) -> None:
        self.held_out, self.patience = held_out, patience

    def release(self) -> None:
        self._best: Values = {}
        self._best_loss, self._best_epoch = math.inf, 0

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return "early stopping (patience=None switches it off)"

    def after_epoch(self, task: CurrentTask) -> None:
        if self.held_out.batch is None:
            return
        loss = task.trial().loss(self.held_out.batch)
        if loss < self._best_loss:
            self._best, self._best_loss, self._best_epoch = task.tensors.snapshot(), loss, task.epoch
        if task.epoch - self._best_epoch >= self.patience or task.epoch == task.epochs - 1:
            task.tensors.assign(self._best)
            task.stop()
