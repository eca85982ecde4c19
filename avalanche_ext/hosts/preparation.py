"""Finds the user's code that prepares a batch in evaluation, so that the methods' own passes get the same batches.

What a plugin does only in training, such as augmentation, is left out of those passes, as training transforms are.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from avalanche_ext.compat.overrides import is_users, original
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.engine.host import Batch
from avalanche_ext.errors import refusal_of
from avalanche_ext.inspection.nests import map_tensors, tensors_in

HOOKS = ("before_eval_iteration", "before_eval_forward")

Step = Callable[[], object]  # changes `strategy.mbatch`


def preparing_steps(strategy: Any, batch: Batch) -> list[Step]:
    """Each hook is tried on a copy of its plugin, since most only count or log, and must not see our batches."""
    steps = [original(strategy, "_unpack_minibatch")] if is_users(strategy, "_unpack_minibatch") else []
    for hook in HOOKS:
        for plugin in strategy.plugins:
            if hasattr(plugin, hook) and is_users(plugin, hook):
                steps += _if_it_prepares(strategy, plugin, hook, partial(prepared, strategy, steps, batch))
    return steps


def prepared(strategy: Any, steps: list[Step], batch: Batch) -> Batch:
    kept = strategy.mbatch, strategy.is_training
    strategy.mbatch, strategy.is_training = map_tensors(batch, torch.clone), False
    try:
        with torch.no_grad():
            for step in steps:
                step()
        return list(strategy.mbatch)
    finally:
        strategy.mbatch, strategy.is_training = kept


def _if_it_prepares(strategy: Any, plugin: Any, hook: str, batch_so_far: Callable[[], Batch]) -> list[Step]:
    found: list[Step] = []

    def attempt() -> None:
        shared = {id(each): each for each in (strategy, strategy.model, strategy.optimizer)}
        step, before = partial(getattr(copy.deepcopy(plugin, shared), hook), strategy), batch_so_far()
        old, new = (list(tensors_in(each)) for each in (before, prepared(strategy, [step], before)))
        if len(old) != len(new) or not all(
            a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(old, new, strict=True)
        ):
            found.append(step)

    with private_randomness(strategy.device):
        refusal_of(attempt)  # A hook that fails outside an evaluation relies on one, and prepares no batch by itself.
    return found
