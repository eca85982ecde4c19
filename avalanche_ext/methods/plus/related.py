"""Two tasks are related if one's network predicts the other's labels."""

import math

from torch import Tensor

from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.stil.detector import Findings

SAMPLES = 256
MAX_CANDIDATES = 32
MIN_SKILL = 0.2
MIN_DEVIATIONS = 4  # above chance, so that luck on a few samples does not count
MIN_FOR_FREQUENCIES = 30  # With fewer samples, all classes are taken as equally frequent.


class RelatedTasks(Findings):
    """`skills` says how well each related task predicts the new one. 0 is chance, and 1 is no error."""

    def __init__(self) -> None:
        self.state = {"similar": {}}

    def release(self) -> None:
        self.skills: dict[int, float] = {}

    def choose_start(self, task: CurrentTask) -> None:
        if candidates := [
            other for other in task.earlier[-MAX_CANDIDATES:] if other != task.label and task.fits(other)
        ]:
            batch = task.data.labelled_sample(SAMPLES)
            candidates = [other for other in candidates if _may_share_classes(task, other, batch)]
            skills = {other: _skill(task, other, batch) for other in candidates}
            self.skills = {other: skill for other, skill in skills.items() if skill > MIN_SKILL}

    def begin(self, task: CurrentTask) -> None:
        """A task whose lower layers alone are inherited counts as similar at those."""
        donors = ((name, task.parent(name)) for name in task.tensors.parameters if name in task.trained)
        parents = {owner(name): donor for name, donor in donors if donor is not None and donor != task.label}
        self.state["similar"][task.label] = {
            layer: sorted({*self.skills, *([parents[layer]] if layer in parents else [])})
            for layer in task.layers(with_head=False)
        }


def _may_share_classes(task: CurrentTask, other: int, batch: Batch) -> bool:
    """A router knows each task's classes, which saves running a network that has learnt none of these."""
    router = task.draft.finished.router
    if router is None or not router.columns[other]["outputs"] or not task.passes.targets.are_classes(batch[1]):
        return True
    return not set(router.columns[other]["classes"]).isdisjoint(batch[1].tolist())


def _skill(task: CurrentTask, other: int, batch: Batch) -> float:
    trial = task.trial(of=other)
    if (logits := trial.class_scores(batch)) is not None:
        return kappa(task.logits_from(other, logits), batch[1])
    if any(
        name not in trial.tensors or trial.tensors[name].shape != task.tensors[name].shape
        for name in task.names(Role.HEAD)
    ):
        return 0  # Its outputs have another shape, so it has no loss on these targets.
    untrained = task.trial(task.alike(task.initial)).loss(batch)
    return 1 - trial.loss(batch) / untrained if untrained > 0 else 0


def kappa(logits: Tensor, y: Tensor) -> float:
    """Cohen's kappa: the accuracy above that of guessing with the same class frequencies."""
    predicted = logits.argmax(1)
    chance, accuracy = float((predicted[:, None] == y).float().mean()), float((predicted == y).float().mean())
    if len(y) < MIN_FOR_FREQUENCIES:
        chance = 1 / logits.shape[1]
    is_luck = accuracy - chance <= MIN_DEVIATIONS * math.sqrt(chance * (1 - chance) / len(y))
    return 0 if is_luck else (accuracy - chance) / (1 - chance)
