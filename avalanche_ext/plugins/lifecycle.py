"""The first and the last plugin of every strategy: where a task starts, and how it is stored."""

import warnings
from typing import Any

import torch

from avalanche_ext.core.plan import HiddenStateWitness, Policy, Role, check_model, make_plan
from avalanche_ext.core.slots import Values
from avalanche_ext.errors import UnsafeModelError
from avalanche_ext.plugins.base import MethodPlugin, Strategy, sample


class BeginTask(MethodPlugin):
    """Gives each tensor its policy, and loads the values that the task starts from."""

    def __init__(self) -> None:
        super().__init__()
        self._held: Values = {}
        self._witness: HiddenStateWitness | None = None

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        x, _ = sample(strategy.adapted_dataset, 2, strategy.device)

        def forward(batch: torch.Tensor) -> torch.Tensor:
            return strategy.run_model(batch, task.label)

        if not memory.tasks:
            check_model(task.slots, forward, x)
            heads = [name for name in task.slots if strategy.heads.in_head(name)]
            strategy.plan = make_plan(task.slots, forward, x, heads, task.trained)
            memory.state["origin"] = task.slots.snapshot()
            memory.state["pretrained"] = (
                strategy.plan["pretrained"] if strategy.pretrained is None else strategy.pretrained
            )
        for name in task.slots:
            task.roles[name], task.policies[name] = strategy.role_and_policy(name)
        self._load_start(strategy)
        if memory.tasks:
            stored = memory.view(memory.tasks[-1])
            values = {
                name: stored[name] if name in stored else task.slots[name].detach().clone() for name in task.slots
            }
            self._witness = HiddenStateWitness(task.slots, forward, x, values)

    def _load_start(self, strategy: Strategy) -> None:
        task, memory = strategy.task, strategy.memory
        shared = memory.state["shared"]
        if resized := [
            name for name in shared if name not in task.slots or task.slots[name].shape != shared[name].shape
        ]:
            raise UnsafeModelError(
                f"{', '.join(resized)} changed shape, but earlier tasks share it. Let only Avalanche's classifiers "
                "grow, or use ONE."
            )
        if task.returning:
            task.parents = {name: task.label for name in task.slots if task.roles[name] != Role.CLASSES}
            task.slots.assign({name: v for name, v in memory.view(task.label).items() if name in task.parents})
        elif memory.tasks:
            task.slots.assign(shared)
            if not strategy.heads.multi_heads:
                task.slots.assign({name: memory.state["origin"][name] for name in task.names(Role.HEAD)})
        if task.continues:
            # The head is projected too. Earlier experiences read everything else as it stands.
            kept = [name for name in task.names(Policy.PER_TASK, Policy.FIRST_TASK) if not _is_head_matrix(task, name)]
        else:
            kept = task.names(Policy.FIRST_TASK) if memory.tasks else []
        self._held = {name: task.slots[name].detach().clone() for name in kept}

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        if strategy.task.continues:
            for module in strategy.task.slots.modules.values():
                if getattr(module, "running_mean", None) is not None:
                    module.eval()

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._held:
            strategy.task.slots.assign(self._held)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        strategy.task.slots.assign(self._held)
        if strategy.task.continues:
            strategy.model.train()
        strategy.require_finite(*strategy.task.slots.parameters.values())
        for problem in self._witness.problems() if self._witness else ():
            warnings.warn(f"Finished tasks may have changed: {problem}", stacklevel=2)

    def release(self) -> None:
        self._held, self._witness = {}, None


class StoreTask(MethodPlugin):
    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        slots = strategy.heads.slots(task.label)  # A forward pass may have registered a buffer.
        shared = dict(memory.state["shared"])
        for name in task.names(Policy.PROJECTED, Policy.FIRST_TASK):
            if name not in shared or (task.policies[name] == Policy.PROJECTED and name not in task.changes):
                shared[name] = slots[name].detach().clone()
        own = {name: slots[name] for name in slots if name not in shared and name not in task.changes}
        memory.store(task.label, shared, own, task.changes)
        # The live model is left on the task just learnt, exactly as stored.
        slots.assign(memory.view(task.label))


def _is_head_matrix(task: Any, name: str) -> bool:
    return task.roles[name] == Role.HEAD and task.slots[name].dim() > 1
