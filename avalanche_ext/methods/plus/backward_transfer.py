"""Backward transfer: a new task rehearses its related tasks, which then adopt its weights where they gain by it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_ext.core import palette
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import Trial
from avalanche_ext.inspection.nests import ABSENT_CLASS, joined, logits_of, map_tensors, row_count, take_rows
from avalanche_ext.inspection.roles import Role
from avalanche_ext.methods.plus.related import RelatedTasks
from avalanche_ext.methods.plus.rounded_changes import first_rounded_step
from avalanche_ext.methods.plus.starts import BestStart
from avalanche_ext.methods.stil.early_stopping import HoldOut

# Every task pays for its held-out samples, also one that no later task will resemble.
MOST_HELD_OUT = 100
# Fewer held-out samples judge no better than a coin.
MIN_HELD_OUT = 50
# How much worse than its own network a small task lets another fit its training samples.
MAX_MISFIT = 0.1
KEPT_SHARES = (1.0, 0.8, 0.6, 0.4)


class Rehearsal(Part):
    """Keeps each task's labelled samples in `state["samples"]`. If it `trains`, each step adds some related ones."""

    def __init__(self, related: RelatedTasks, samples: int, trains: bool = True) -> None:
        self.related, self.samples, self.trains = related, samples, trains
        self.state = {"samples": {}}

    def release(self) -> None:
        self._pools: list[Batch] = []
        self._loss: Tensor | None = None

    def kept(self, task: int) -> Batch | None:
        return palette.unpack(self.state["samples"].get(task))

    def begin(self, task: CurrentTask) -> None:
        kept = {other: batch for other in self.related.skills if self.trains and (batch := self.kept(other))}
        usable = [batch for other in kept if row_count(batch := _learnable(task, other, kept[other])) > 1]
        by_form: dict[str, list[Batch]] = {}
        for batch in usable:  # Samples that are padded to other lengths cannot share a batch.
            by_form.setdefault(repr(map_tensors(batch, lambda tensor: tensor.shape[1:])), []).append(batch)
        self._pools = list(map(joined, by_form.values()))

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return "rehearsing and holding out samples (backward_transfer=False switches them off)"

    def before_step(self, task: CurrentTask) -> None:
        if self._pools and task.batch is not None:
            pool = self._pools[task.step % len(self._pools)]
            batch = take_rows(pool, torch.randint(row_count(pool), (task.data.largest_batch(with_gradients=True),)))
            self._loss = task.passes.loss(batch, task.passes.outputs(batch))

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        loss, self._loss = self._loss, None
        return loss

    def after_storing(self, task: CurrentTask) -> None:
        self.state["samples"][task.label] = palette.pack(task.data.labelled_sample(self.samples)[:2])

    def forget(self, task: int) -> None:
        self.state["samples"].pop(task, None)


def _learnable(task: CurrentTask, other: int, batch: Batch) -> Batch:
    """Another task's samples under this task's columns, without those of classes that its head lacks."""
    if not task.passes.targets.are_classes(batch[1]):
        return batch
    logits, y = logits_of(task.trial().outputs(batch)), batch[1]
    if logits.dim() != 2 or logits.shape[1] == 1:
        return batch
    y = task.classes.targets_from(task.classes_of(other), y, logits.shape[1])
    return take_rows([batch[0], y], (y >= 0) & (logits.gather(1, y.clamp(min=0)[:, None])[:, 0] != ABSENT_CLASS))


class InterpolateWithParent(Part):
    """Fine-tuning on a small task overfits it, and overwrites what the parent knew of the same problem. So, just before
    rounding begins, the task keeps only the share of its change that gives the lowest loss on its held-out samples.
    """

    def __init__(self, start: BestStart, held_out: HoldOut) -> None:
        self.start, self.held_out = start, held_out

    def release(self) -> None:
        self._inherited: Values = {}

    def begin(self, task: CurrentTask) -> None:
        if self.start.whole_parent is not None and self.held_out.batch is not None:
            self._inherited = {name: task.tensors[name].detach().clone() for name in task.trained}

    def constrain_step(self, task: CurrentTask) -> None:
        if not self._inherited or (batch := self.held_out.batch) is None or task.step + 1 != first_rounded_step(task):
            return

        def keeping(share: float) -> Values:
            return {name: torch.lerp(start, task.tensors[name], share) for name, start in self._inherited.items()}

        task.tensors.assign(keeping(min(KEPT_SHARES, key=lambda share: task.trial(keeping(share)).loss(batch))))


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

        offers = [list(task.without_head(new_values))]
        is_aligned = task.classes.are_aligned_with(task.classes_of(old))
        if is_aligned and all(old_values[name].shape == new_values[name].shape for name in task.names(Role.HEAD)):
            offers.append(offers[0] + task.names(Role.HEAD))
        errors = list(map(error, offers))
        if min(errors) < error([]) + margin:
            task.draft.revise(
                old, {name: task.store.tasks[task.label][name] for name in offers[errors.index(min(errors))]}
            )


def _error(trial: Trial, batch: Batch) -> float:
    """The probability given to wrong classes: as meaningful as the error rate, and less noisy on a small sample."""
    if (logits := trial.class_scores(batch)) is not None:
        return float(1 + F.nll_loss(torch.softmax(logits, dim=1), batch[1]))
    return trial.loss(batch)
