"""Two tasks are related if one's network predicts the other's labels."""

import math

from torch import Tensor

from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.parts.findings import Findings
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.parts.trial import Trial
from avalanche_ext.training.host import Batch

SAMPLES = 256
MAX_CANDIDATES = 32
MIN_SKILL = 0.2
MIN_DEVIATIONS = 4  # above chance, so that luck on a few samples does not count
MIN_FOR_FREQUENCIES = 30  # With fewer samples, all classes are taken as equally frequent.


class RelatedTasks(Findings):
    """`skills` has the related ones among the latest tasks, the latest last: 0 is chance, and 1 is no error."""

    def __init__(self) -> None:
        self.state = {"similar": {}}

    def release(self) -> None:
        self.skills: dict[int, float] = {}

    def choose_start(self, task: CurrentTask) -> None:
        if candidates := [other for other in task.earlier[-MAX_CANDIDATES:] if other != task.label]:
            batch, trials = task.data.sample(SAMPLES), (task.trial(of=other) for other in candidates)
            skills = dict(zip(candidates, (_skill(task, trial, batch) for trial in trials), strict=True))
            self.skills = {other: skill for other, skill in skills.items() if skill > MIN_SKILL}

    def begin(self, task: CurrentTask) -> None:
        """A task whose lower layers alone are inherited counts as similar at those."""
        parents = {owner(n): parent for n, parent in task.parents.items() if n in task.trained and parent != task.label}
        hidden = [layer for layer in task.layers() if layer not in map(owner, task.names(Role.HEAD))]
        self.state["similar"][task.label] = {
            layer: sorted({*self.skills, *([parents[layer]] if layer in parents else [])}) for layer in hidden
        }


def _skill(task: CurrentTask, trial: Trial, batch: Batch) -> float:
    try:
        if (logits := trial.class_scores(batch)) is not None:
            return _kappa(logits, batch[1])
        untrained = task.trial(task.initial).loss(batch)
        return 1 - trial.loss(batch) / untrained if untrained > 0 else 0
    except (RuntimeError, ValueError):  # The earlier network takes inputs, or gives outputs, of another shape.
        return 0


def _kappa(logits: Tensor, y: Tensor) -> float:
    """Cohen's: accuracy above that of guessing with the same class frequencies."""
    predicted = logits.argmax(1)
    chance, accuracy = float((predicted[:, None] == y).float().mean()), float((predicted == y).float().mean())
    if len(y) < MIN_FOR_FREQUENCIES:
        chance = 1 / logits.shape[1]
    is_luck = accuracy - chance <= MIN_DEVIATIONS * math.sqrt(chance * (1 - chance) / len(y))
    return 0 if is_luck else (accuracy - chance) / (1 - chance)
