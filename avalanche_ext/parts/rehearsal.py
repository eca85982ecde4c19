"""Train on related tasks' kept samples too, so that the new network serves those tasks better than their own."""

import torch
from torch import Tensor

from avalanche_ext.core import palette
from avalanche_ext.inspection.heads import ABSENT_CLASS, joined
from avalanche_ext.inspection.nests import logits_of, map_tensors, row_count, take_rows
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.related import RelatedTasks
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.training.experiences import is_label_column
from avalanche_ext.training.host import Batch


class Rehearsal(Part):
    """Keeps `state["samples"][task]`, inputs and labels, also if it never `trains` on them."""

    def __init__(self, related: RelatedTasks, samples: int, trains: bool = True) -> None:
        self.related, self.samples, self.trains = related, samples, trains
        self.state = {"samples": {}}

    def release(self) -> None:
        self._pools: list[Batch] = []
        self._loss: Tensor | None = None

    def kept(self, task: int) -> Batch | None:
        return palette.unpack(self.state["samples"].get(task))

    def begin(self, task: CurrentTask) -> None:
        kept = (self.kept(other) for other in self.related.skills if self.trains)
        usable = [batch for batch in (_learnable(task, batch) for batch in kept if batch) if row_count(batch) > 1]
        by_form: dict[str, list[Batch]] = {}
        for batch in usable:  # Samples that are padded to other lengths cannot share a batch.
            by_form.setdefault(repr(map_tensors(batch, lambda tensor: tensor.shape[1:])), []).append(batch)
        self._pools = list(map(joined, by_form.values()))

    def before_step(self, task: CurrentTask) -> None:
        if self._pools and task.batch is not None:
            pool = self._pools[task.step % len(self._pools)]
            batch = take_rows(pool, torch.randint(row_count(pool), (task.data.largest(with_gradients=True),)))
            self._loss = task.caller.loss(batch, task.caller.outputs(batch))

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        loss, self._loss = self._loss, None
        return loss

    def after_storing(self, task: CurrentTask) -> None:
        self.state["samples"][task.label] = palette.pack(task.data.sample(self.samples)[:2])

    def forget(self, task: int) -> None:
        self.state["samples"].pop(task, None)


def _learnable(task: CurrentTask, batch: Batch) -> Batch:
    """Without the samples of classes that this task's head lacks."""
    if not task.caller.runner.heads.grows or not is_label_column(batch[1]):
        return batch
    logits = logits_of(task.trial().outputs(batch))
    return take_rows(batch, logits.gather(1, batch[1][:, None])[:, 0] != ABSENT_CLASS) if logits.dim() == 2 else batch
