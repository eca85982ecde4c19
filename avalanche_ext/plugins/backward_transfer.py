"""Let old tasks adopt a later task's weights, where their held-out samples show a gain."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_ext.compat.experiences import is_label_column
from avalanche_ext.core.memory import TaskRecord
from avalanche_ext.core.plan import Role
from avalanche_ext.core.slots import Values
from avalanche_ext.plugins.base import MethodPlugin, Strategy
from avalanche_ext.plugins.held_out import held_out_logits

MIN_HELD_OUT = 10


class BackwardTransfer(MethodPlugin):
    """Keeps `state["held_out"][task]`, inputs and labels. Adopting only moves references, so it adds no bytes and
    cannot change any other task.
    """

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.state = {"held_out": {}}

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task = strategy.task
        if not self.enabled:
            return
        for old in [other for other in self.state["held_out"] if other in task.nearest]:
            self._offer(strategy, old)
        if task.held_out is not None and len(task.held_out[0]) >= MIN_HELD_OUT:
            self.state["held_out"][task.label] = list(task.held_out)

    def _offer(self, strategy: Strategy, old: int) -> None:
        task, memory = strategy.task, strategy.memory
        records, (x, y) = memory.state["tasks"], self.state["held_out"][old]
        old_values, new_values = memory.view(old), memory.view(task.label)

        def error(values: Values) -> float:
            return _error(strategy, held_out_logits(strategy, old, values, x, y), y)

        body = [name for name in new_values if task.roles.get(name) not in (Role.HEAD, Role.CLASSES)]
        offers = [body]
        if all(old_values[name].shape == new_values[name].shape for name in task.names(Role.HEAD)):
            offers.append(body + task.names(Role.HEAD))
        errors = [error({**old_values, **{name: new_values[name] for name in names}}) for names in offers]
        if min(errors) < error(old_values):
            names, kept, new = offers[errors.index(min(errors))], records[old], records[task.label]
            own = {**kept["own"], **{name: new["own"][name] for name in names if name in new["own"]}}
            changes = {**kept["changes"], **{name: new["changes"][name] for name in names if name in new["changes"]}}
            memory.replace(old, TaskRecord(own=own, changes=changes))


def _error(strategy: Strategy, logits: Tensor, y: Tensor) -> float:
    """The probability given to wrong classes: as meaningful as the error rate, and less noisy on a small sample."""
    if logits.dim() == 2 and is_label_column(y):
        return float(1 + F.nll_loss(torch.softmax(logits, dim=1), y))
    return float(strategy._criterion(logits, y))
