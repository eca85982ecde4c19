"""Let old tasks adopt a later task's weights, where they gain by it."""

import torch
import torch.nn.functional as F

from avalanche_ext.core import palette
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.held_out import HoldOut
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.rehearsal import Rehearsal
from avalanche_ext.parts.related import RelatedTasks
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.parts.trial import Trial
from avalanche_ext.training.host import Batch

# Fewer held-out samples judge no better than a coin.
MIN_HELD_OUT = 50
# How much worse than its own network a small task lets another fit its training samples.
MAX_MISFIT = 0.1


class BackwardTransfer(Part):
    """A related task adopts the new weights if they do better on its held-out samples, `state["held_out"][task]`. One
    that was too small to spare any adopts them if they fit its rehearsed samples.

    Adopting only moves references, so it adds no bytes and cannot change any other task.
    """

    def __init__(self, held_out: HoldOut, related: RelatedTasks, rehearsal: Rehearsal) -> None:
        self.held_out, self.related, self.rehearsal = held_out, related, rehearsal
        self.state = {"held_out": {}}

    def after_storing(self, task: CurrentTask) -> None:
        for old in self.related.skills:
            if old in self.state["held_out"]:
                self._offer(task, old, palette.unpack(self.state["held_out"][old]), margin=0)
            elif (rehearsed := self.rehearsal.kept(old)) is not None:
                self._offer(task, old, rehearsed, MAX_MISFIT)
        if self.held_out.batch is not None and row_count(self.held_out.batch) >= MIN_HELD_OUT:
            self.state["held_out"][task.label] = palette.pack(self.held_out.batch[:2])

    def forget(self, task: int) -> None:
        self.state["held_out"].pop(task, None)

    def _offer(self, task: CurrentTask, old: int, batch: Batch, margin: float) -> None:
        old_values, new_values = task.store.values(old), task.store.values(task.label)
        if old_values.keys() != new_values.keys():  # The model has grown in between.
            return

        def error(names: list[str]) -> float:
            return _error(task.trial({name: new_values[name] for name in names}, old), batch)

        offers = [list(task.body(new_values))]
        if all(old_values[name].shape == new_values[name].shape for name in task.names(Role.HEAD)):
            offers.append(offers[0] + task.names(Role.HEAD))
        errors = list(map(error, offers))
        if min(errors) < error([]) + margin:
            task.revise(old, {name: task.store.tasks[task.label][name] for name in offers[errors.index(min(errors))]})


def _error(trial: Trial, batch: Batch) -> float:
    """The probability given to wrong classes: as meaningful as the error rate, and less noisy on a small sample."""
    if (logits := trial.class_scores(batch)) is not None:
        return float(1 + F.nll_loss(torch.softmax(logits, dim=1), batch[1]))
    return trial.loss(batch)
