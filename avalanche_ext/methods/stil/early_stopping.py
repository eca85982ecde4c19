"""Samples that training never sees, and early stopping on them. The job's plateau schedule uses it too."""

import torch
from avalanche.benchmarks.utils import AvalancheDataset

from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.hosts.scoring import BestEpoch

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 300


def hold_out(dataset: AvalancheDataset, count: int) -> tuple[AvalancheDataset, AvalancheDataset]:
    """`count` random samples, and the rest."""
    order = torch.randperm(len(dataset)).tolist()
    return dataset.subset(order[:count]), dataset.subset(order[count:])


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
            validation, rest = hold_out(dataset, count)
            data.train_on(rest)
        self.batch = data.labelled_sample(MAX_HELD_OUT, validation)


class EarlyStopping(Part):
    """Stops after `patience` epochs without a lower held-out loss, and ends on the best epoch's weights."""

    def __init__(self, held_out: HoldOut, patience: int) -> None:
        self.held_out, self.patience = held_out, patience

    def release(self) -> None:
        self._best = BestEpoch()

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return "early stopping (patience=None switches it off)"

    def after_epoch(self, task: CurrentTask) -> None:
        if self.held_out.batch is None:
            return
        waited = self._best.epochs_since(task.trial().loss(self.held_out.batch), task.tensors)
        if waited >= self.patience or task.epoch == task.epochs - 1:
            task.tensors.assign(self._best.weights)
            task.stop()
