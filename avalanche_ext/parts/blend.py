"""Pull a task's weights part of the way back to those it inherited."""

import torch

from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.held_out import HoldOut
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.rounded_changes import first_rounded_step
from avalanche_ext.parts.task import CurrentTask

KEPT_SHARES = (1.0, 0.8, 0.6, 0.4)


class BlendWithParent(Part):
    """Fine-tuning on a small task overwrites what the parent knew of the same problem. Just before rounding begins,
    keep the share of the change that the held-out sample likes best.
    """

    def __init__(self, held_out: HoldOut) -> None:
        self.held_out = held_out

    def release(self) -> None:
        self._start: Values = {}

    def begin(self, task: CurrentTask) -> None:
        if task.parents and all(name in task.parents for name in task.names(Role.HEAD)):
            learnt = (
                name for name in task.tensors if name not in task.frozen and task.tensors[name].is_floating_point()
            )
            self._start = {name: task.tensors[name].detach().clone() for name in learnt}

    def constrain_step(self, task: CurrentTask) -> None:
        if not self._start or (batch := self.held_out.batch) is None or task.step + 1 != first_rounded_step(task):
            return

        def blended(share: float) -> Values:
            return {name: torch.lerp(start, task.tensors[name].detach(), share) for name, start in self._start.items()}

        task.tensors.assign(blended(min(KEPT_SHARES, key=lambda share: task.trial(blended(share)).loss(batch))))
