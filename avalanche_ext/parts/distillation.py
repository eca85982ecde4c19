"""Keep what a related parent knew, without any of its samples."""

import torch.nn.functional as F
from torch import Tensor

from avalanche_ext.inspection.heads import ABSENT_CLASS
from avalanche_ext.inspection.nests import logits_of
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.starts import BestStart
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.parts.trial import Trial
from avalanche_ext.training.experiences import is_label_column

TEMPERATURE = 2
WEIGHT = 0.25


class DistilParent(Part):
    """Fine-tuning on a small task overwrites what the parent knew of the same problem. So the task also learns to
    give the parent's probabilities on its own inputs.
    """

    def __init__(self, start: BestStart) -> None:
        self.start = start

    def release(self) -> None:
        self._teacher: Trial | None = None

    def begin(self, task: CurrentTask) -> None:
        if self.start.whole_parent is not None:
            self._teacher = task.trial(of=self.start.whole_parent)

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        if self._teacher is None or (batch := task.batch) is None or not is_label_column(batch[1]):
            return None
        taught, learnt = logits_of(self._teacher.run(batch)), logits_of(task.outputs)
        if taught.dim() != 2:
            return None
        taught, learnt = (logits[:, : min(taught.shape[1], learnt.shape[1])].float() for logits in (taught, learnt))
        absent = (taught == ABSENT_CLASS) | (learnt == ABSENT_CLASS)  # Only classes that both heads have count.
        wanted, given = ((logits.masked_fill(absent, ABSENT_CLASS) / TEMPERATURE) for logits in (taught, learnt))
        return WEIGHT * TEMPERATURE**2 * F.kl_div(given.log_softmax(1), wanted.softmax(1), reduction="batchmean")
