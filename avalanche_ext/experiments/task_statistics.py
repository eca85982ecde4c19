"""Our methods keep batch norm's running statistics for each task. With task labels, a fair baseline does too.

Statistics that are merely kept go stale as the weights move, and are then worse than shared ones. So each finished
task's follow the change that training makes to the statistics of the new task's samples. No sample is stored.
"""

import copy
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import avalanche_forward
from avalanche.training.plugins import ReplayPlugin
from torch import Tensor, nn

from avalanche_ext.core.seeding import generator, private_randomness
from avalanche_ext.datasets.batches import read
from avalanche_ext.datasets.experiences import task_labels
from avalanche_ext.inspection.nests import to_device
from avalanche_ext.methods.stil.batch_norm import TINY

SAMPLES = 512

Statistics = dict[str, tuple[Tensor, Tensor]]  # by layer, the mean and the variance


class TaskStatistics(SupervisedPlugin):
    def __init__(self) -> None:
        super().__init__()
        self.by_task: dict[int, Statistics] = {}
        self._layers: list[str] = []
        self._before: Statistics = {}
        self._live: Statistics = {}

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # Replay trains all tasks under the statistics of its mixed batches, so those are the right ones.
        replays = any(isinstance(plugin, ReplayPlugin) for plugin in strategy.plugins)
        is_one_task = not replays and len(task_labels(strategy.experience)) == 1
        self._layers = [name for name, layer in strategy.model.named_modules() if is_one_task and _learns(layer)]
        self._before = _measured(strategy, self._layers) if self.by_task and self._layers else {}

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        after = _measured(strategy, self._layers) if self._before else {}
        for statistics in self.by_task.values():
            for name in statistics.keys() & after.keys():
                (mean, variance), (mean_0, variance_0), (mean_1, variance_1) = (
                    each[name] for each in (statistics, self._before, after)
                )
                growth = (variance_1 + TINY) / (variance_0 + TINY)
                statistics[name] = mean_1 + (mean - mean_0) * growth.sqrt(), variance * growth
        if self._layers:
            self.by_task[task_labels(strategy.experience)[0]] = _of(strategy.model, self._layers)

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        tasks = task_labels(strategy.experience) if self.by_task else []
        if len(tasks) == 1 and (own := self.by_task.get(tasks[0])):
            self._live = _of(strategy.model, list(own))
            _assign(strategy.model, own)

    def after_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        _assign(strategy.model, self._live)
        self._live = {}

    def earlier(self) -> list[list[list[Tensor]]]:
        """Those that must be stored beside the model, which holds the latest task's."""
        return [list(map(list, statistics.values())) for statistics in self.by_task.values()][:-1]


def _learns(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats and layer.training


@torch.no_grad()
def _measured(strategy: Any, names: list[str]) -> Statistics:
    """On the same samples of the task in training each time."""
    weights = {id(parameter): parameter for parameter in strategy.model.parameters()}
    model, dataset = copy.deepcopy(strategy.model, weights).eval(), strategy.experience.dataset.eval()
    for layer in map(model.get_submodule, names):
        layer.train().reset_running_stats()
        layer.momentum = None  # a plain mean over the batches
    order, (task,) = torch.randperm(len(dataset), generator=generator("statistics")), task_labels(strategy.experience)
    size = min(strategy.train_mb_size, len(order))
    with private_randomness(strategy.device):
        for x, *_ in read(dataset, order[: max(1, min(SAMPLES, len(order)) // size) * size], size):
            avalanche_forward(model, to_device(x, strategy.device), task)
    return _of(model, names)


def _of(model: Any, names: list[str]) -> Statistics:
    layers = zip(names, map(model.get_submodule, names), strict=True)
    return {name: (layer.running_mean.clone(), layer.running_var.clone()) for name, layer in layers}


def _assign(model: Any, statistics: Statistics) -> None:
    for name, (mean, variance) in statistics.items():
        model.get_submodule(name).running_mean.copy_(mean)
        model.get_submodule(name).running_var.copy_(variance)
