"""Parameters that were frozen when the first task began, and that a loop trains later, as in gradual unfreezing."""

import warnings

from torch.optim import Optimizer

from avalanche_ext.engine import checks
from avalanche_ext.engine.part import PartList
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.heads import Heads
from avalanche_ext.inspection.roles import Plan

_FIX = "Have it trainable, and in the strategy's optimizer, as the first task begins. You may freeze it after that."


def newly_thawed(task: CurrentTask, optimizer: Optimizer) -> set[str]:
    if not task.never_trained:
        return set()
    held = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    return {task.never_trained.pop(id(p)) for p in held if id(p) in task.never_trained}


def plan_after_thawing(names: set[str], task: CurrentTask, plan: Plan, parts: PartList, heads: Heads) -> Plan:
    """The method takes such a parameter over if it can. It cannot once a finished task has read it unprotected, so
    then each task keeps its own copy.
    """
    task.thawed |= names
    treating = [part for part in parts if part.roles]
    if not task.earlier and all(part.takes_thawed_tensors for part in treating):
        roles = {name: role for name, role in checks.roles_of(heads, task, names).items() if name in names}
        task.assign_roles(roles)
        return plan | {"roles": plan["roles"] | roles}
    name = max(sorted(names), key=lambda name: task.tensors[name].numel())
    if task.unlabelled:
        raise InputError(f"{name} was frozen in the first experience, so training it now would forget that. {_FIX}")
    if treating and task.tensors[name].dim() > 1:
        warnings.warn(
            f"{name} was frozen when the first task began, so every task that trains it stores a whole copy. {_FIX}",
            stacklevel=2,
        )
    return plan
