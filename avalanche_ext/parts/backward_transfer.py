"""Let old tasks adopt a later task's weights, where their held-out samples show a gain."""

import torch
import torch.nn.functional as F

from avalanche_ext.inspection.nests import logits_of, row_count
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.detector import SimilarTasks
from avalanche_ext.parts.held_out import HoldOut
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.parts.trial import Trial
from avalanche_ext.training.experiences import is_label_column
from avalanche_ext.training.host import Batch

MIN_HELD_OUT = 10


class BackwardTransfer(Part):
    """Keeps `state["held_out"][task]`, inputs and labels. Adopting only moves references, so it adds no bytes and
    cannot change any other task.
    """

    def __init__(self, held_out: HoldOut, detector: SimilarTasks) -> None:
        self.held_out, self.detector = held_out, detector
        self.state = {"held_out": {}}

    def after_storing(self, task: CurrentTask) -> None:
        for old in [other for other in self.state["held_out"] if other in self.detector.nearest]:
            self._offer(task, old)
        if self.held_out.batch is not None and row_count(self.held_out.batch) >= MIN_HELD_OUT:
            self.state["held_out"][task.label] = self.held_out.batch[:2]

    def forget(self, task: int) -> None:
        self.state["held_out"].pop(task, None)

    def _offer(self, task: CurrentTask, old: int) -> None:
        old_values, new_values = task.store.values(old), task.store.values(task.label)
        if old_values.keys() != new_values.keys():  # The model has grown in between.
            return

        def error(names: list[str]) -> float:
            return _error(task.trial({name: new_values[name] for name in names}, old), self.state["held_out"][old])

        offers = [list(task.body(new_values))]
        if all(old_values[name].shape == new_values[name].shape for name in task.names(Role.HEAD)):
            offers.append(offers[0] + task.names(Role.HEAD))
        errors = list(map(error, offers))
        if min(errors) < error([]):
            task.revise(old, {name: task.store.tasks[task.label][name] for name in offers[errors.index(min(errors))]})


def _error(trial: Trial, batch: Batch) -> float:
    """The probability given to wrong classes: as meaningful as the error rate, and less noisy on a small sample."""
    outputs = trial.outputs(batch)
    if (logits := logits_of(outputs)).dim() == 2 and logits.shape[1] > 1 and is_label_column(batch[1]):
        return float(1 + F.nll_loss(torch.softmax(logits, dim=1), batch[1]))
    return trial.loss(batch, outputs)
