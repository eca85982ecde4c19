"""ONE: a separate network per task. It forgets nothing and shares nothing, so other methods are measured against it."""

from dataclasses import dataclass

from avalanche_ext.arguments import Flag
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.hosts.strategy import ContinualStrategy
from avalanche_ext.inspection.roles import Role


class FreshStart(Part):
    """Every task starts from the initial weights."""

    def choose_start(self, task: CurrentTask) -> None:
        if task.earlier and not task.returning:
            task.start_afresh()


class WarmStart(Part):
    """Every task starts from all of the previous task's weights."""

    def choose_start(self, task: CurrentTask) -> None:
        if task.earlier and not task.returning:
            task.start_afresh()
            task.inherit(task.earlier[-1], inheritable(task))


def inheritable(task: CurrentTask) -> list[str]:
    """Every tensor but the frozen ones, and those that record which classes a head has."""
    return [name for name in task.tensors if name not in task.frozen and task.role(name) != Role.CLASSES]


@dataclass(kw_only=True, eq=False, repr=False)
class ONEArguments(Arguments):
    warm_start: Flag = False


@dataclass(kw_only=True, eq=False)
class ONEPlugin(ONEArguments, MethodPlugin):
    departures = {"warm_start": [True]}

    def parts(self) -> list[Part]:
        return [WarmStart() if self.warm_start else FreshStart()]


@dataclass(kw_only=True, eq=False, repr=False)
class ONE(ONEArguments, ContinualStrategy):
    """A separate network per task, each trained from the model's initial weights.

    :param warm_start: Fine-tune a copy of the previous task's network, head included.
    """

    plugin_type = ONEPlugin
