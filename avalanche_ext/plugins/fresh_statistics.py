"""Keep old tasks' running statistics in step with the shared weights."""

import math
from typing import Any

from torch import Tensor, nn

from avalanche_ext.core.capture import CHUNK
from avalanche_ext.core.memory import TaskRecord
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.slots import Values, owner
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy
from avalanche_ext.plugins.detector import SimilarTasks


class RefreshStatistics(MethodPlugin):
    """Projection leaves a little of each old task's input unprotected. Later tasks learn in just those directions,
    which moves the mean and variance that the old task's norm layers see.
    """

    def __init__(self, enabled: bool, detector: SimilarTasks) -> None:
        super().__init__()
        samples = detector.samples
        require(not enabled or samples > 0, "kept_samples", samples, "above 0 with refresh_statistics=True")
        self.enabled, self._detector = enabled, detector

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        memory, samples = strategy.memory, self._detector.state["samples"]
        for old in memory.tasks if self.enabled else ():
            if old != strategy.task.label and old in samples:
                record = memory.state["tasks"][old]
                own = {**record["own"], **_statistics(strategy, old, samples[old])}
                memory.replace(old, TaskRecord(own=own, changes=record["changes"]))


def _statistics(strategy: Strategy, task: int, x: Tensor) -> Values:
    """As training would measure them, with dropout. Torch's `update_bn` would wipe a layer kept in evaluation mode."""
    slots = strategy.heads.slots(task)
    norms = {
        name: module
        for name, module in slots.modules.items()
        if isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats
    }
    if not norms:
        return {}
    momenta = {norm: norm.momentum for norm in norms.values()}
    with strategy.showing(task, strategy.memory.view(task)) as forward, private_randomness(x.device, "norms", task):
        try:
            strategy.model.train()
            for count, batch in enumerate(x.tensor_split(math.ceil(len(x) / CHUNK)), start=1):
                for norm in momenta:
                    norm.momentum = 1 / count
                forward(batch)
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
        wanted = [name for name in slots.buffers if owner(name) in norms and slots[name].is_floating_point()]
        return {name: slots[name].clone() for name in wanted}
