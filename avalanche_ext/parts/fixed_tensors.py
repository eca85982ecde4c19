"""What STIL and GPM cannot project, and so hold still."""

from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask


class FixedTensors(Part):
    """Norm layers learn on the first task only. Without task labels, so does all that would be kept per task, since
    earlier experiences read it as it stands.
    """

    roles, treatment = (Role.NORM,), "frozen after the first task"

    def release(self) -> None:
        self._held: Values = {}

    def begin(self, task: CurrentTask) -> None:
        names = task.names(Role.NORM) if task.earlier else []
        if task.unlabelled:
            moving = {*task.matrices(Role.LAYER, Role.HEAD), *task.frozen}
            names = [name for name in task.tensors if name not in moving]
        self._held = {name: task.tensors[name].detach().clone() for name in names}

    def before_epoch(self, task: CurrentTask) -> None:
        for module in task.tensors.modules.values() if task.unlabelled else ():
            if getattr(module, "running_mean", None) is not None:
                module.eval()

    def constrain_step(self, task: CurrentTask) -> None:
        if self._held:
            task.tensors.assign(self._held)

    def finish(self, task: CurrentTask) -> None:
        task.tensors.assign(self._held)
        if task.unlabelled:
            task.tensors.model.train()

    def encode(self, task: CurrentTask) -> None:
        for name in task.names(Role.NORM):
            task.keep_shared(name, task.tensors[name])
