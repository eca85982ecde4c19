"""Our methods keep batch norm's running statistics for each task. With task labels, a fair baseline does too."""

from typing import Any

from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_ext.core.tree import Values
from avalanche_ext.datasets.experiences import task_labels


class TaskStatistics(SupervisedPlugin):
    """Evaluates a finished task under the statistics that the model had when that task ended."""

    def __init__(self) -> None:
        super().__init__()
        self.by_task: dict[int, Values] = {}
        self._live: Values = {}

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if statistics := _statistics(strategy.model):
            self.by_task |= dict.fromkeys(task_labels(strategy.experience), statistics)

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        tasks = task_labels(strategy.experience) if self.by_task else []
        if len(tasks) == 1 and tasks[0] in self.by_task:
            self._live = _statistics(strategy.model)
            _assign(strategy.model, self.by_task[tasks[0]])

    def after_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        _assign(strategy.model, self._live)
        self._live = {}

    def earlier(self) -> list[Values]:
        """Those that must be stored beside the model, which holds the latest task's."""
        return list({id(values): values for values in self.by_task.values()}.values())[:-1]


def _statistics(model: nn.Module) -> Values:
    return {
        name: each.clone() for name, each in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    }


def _assign(model: nn.Module, values: Values) -> None:
    for name, value in values.items():
        model.get_buffer(name).copy_(value)
