"""A strategy's whole state: taken to save it, and put back to load it or to undo a failed task."""

from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from avalanche_ext.compat.experiences import TaskDescription
from avalanche_ext.compat.optimizers import restore_schedule, schedule_state
from avalanche_ext.core.memory import TaskMemory
from avalanche_ext.core.slots import Structure, Values
from avalanche_ext.core.storage import load_tree, save_tree
from avalanche_ext.core.tree import map_leaves
from avalanche_ext.errors import InputError, StateFileError


class Lesson(TypedDict):
    """One finished experience: enough to grow its head again, and to trace the model."""

    task: int
    classes: list[int]
    input_shape: list[int]
    input_type: str


def _take(strategy: Any) -> dict[str, Any]:
    tree = {
        "strategy": _method_name(strategy),
        "seed": strategy.seed,
        "history": strategy.history,
        "plan": strategy.plan,
        "memory": strategy.memory.state,
        "plugins": [plugin.state for plugin in strategy.method_plugins if plugin.state],
        "schedule": schedule_state(strategy),
        "unused_head": _unused_head(strategy),
    }
    return map_leaves(tree)


def _unused_head(strategy: Any) -> Values:
    """A multi-head classifier is built with a head for task 0, which is not drawn from our seed."""
    heads = strategy.heads
    if not heads.multi_heads or 0 in strategy.memory:
        return {}
    return {name: value.detach().clone() for name, value in heads.slots(0).items() if heads.in_head(name)}


def _put(strategy: Any, tree: dict[str, Any]) -> None:
    strategy.seed, strategy.history, strategy.plan = tree["seed"], tree["history"], tree["plan"]
    strategy.memory = TaskMemory(tree["memory"])
    strategy._adapted = set(strategy.memory.tasks)
    for plugin, state in zip([p for p in strategy.method_plugins if p.state], tree["plugins"], strict=True):
        plugin.state = state
    restore_schedule(strategy, tree["schedule"])


def _method_name(strategy: Any) -> str:
    """The name of our class, also for a user's subclass of it."""
    return next(base.__name__ for base in type(strategy).__mro__ if base.__module__.startswith("avalanche_ext."))


class Rollback:
    def __init__(self, strategy: Any, task: int) -> None:
        self._tree, self._structure, self._task = _take(strategy), Structure(strategy.model), task
        slots = strategy.heads.slots(task)
        # The live model is usually as the last task was stored, and needs no second copy.
        stored = strategy.memory.view(strategy.memory.tasks[-1]) if strategy.memory.tasks else {}
        is_lazy = any(map(nn.parameter.is_lazy, slots.values()))
        self._values = {} if is_lazy else {name: _kept(slots[name], stored.get(name)) for name in slots}

    def apply(self, strategy: Any) -> None:
        _put(strategy, self._tree)
        self._structure.restore()
        strategy.heads.slots(self._task).assign(self._values)
        strategy.heads.slots(0).assign(self._tree["unused_head"])


def _kept(live: Tensor, stored: Tensor | None) -> Tensor:
    if stored is not None and (stored.dtype, stored.device) == (live.dtype, live.device) and torch.equal(stored, live):
        return stored
    return live.detach().clone()


def save(strategy: Any, path: Path) -> None:
    # During a task, as from a plugin, the state is that of the last finished one.
    tree = _take(strategy) if strategy._rollback is None else strategy._rollback._tree
    if not tree["history"]:
        raise InputError("There is nothing to save yet. Call save() once a task is finished.")
    if path.is_dir():
        raise InputError(f"Cannot save to {path}: it is a folder. Give a file name.")
    # Saved from a plugin's after_training_exp, the clock has not counted the experience yet.
    tree["schedule"][0]["train_exp_counter"] = len(tree["history"])
    save_tree(tree, path)


def load(strategy: Any, path: Path) -> None:
    if strategy.task is not None:
        raise InputError("A strategy cannot load a state while it trains. Call load() between tasks.")
    rollback = Rollback(strategy, strategy.memory.tasks[-1] if strategy.memory.tasks else 0)
    try:
        _load(strategy, load_tree(path, strategy.device))
    except BaseException as error:
        rollback.apply(strategy)
        if isinstance(error, StateFileError):
            raise StateFileError(f"Cannot load {path}: {error}.") from None
        if isinstance(error, OSError):
            raise StateFileError(f"Cannot load {path}: {error.strerror}. Check the path.") from None
        if isinstance(error, LookupError | TypeError | ValueError | AttributeError | RuntimeError | SafetensorError):
            raise StateFileError(f"Cannot load {path}: its contents are inconsistent ({error!r}).") from error
        raise


def _load(strategy: Any, tree: dict[str, Any]) -> None:
    if tree["strategy"] != _method_name(strategy):
        raise StateFileError(f"it holds a {tree['strategy']}, not a {_method_name(strategy)}. Build that strategy")
    memory, heads = TaskMemory(tree["memory"]), strategy.heads
    _check_layers(strategy, memory)
    heads.shrink()
    heads.slots(0).assign(tree["unused_head"])
    stored = [value.numel() for record in memory.state["tasks"].values() for value in record["own"].values()]
    for lesson in tree["history"] if heads.grows else ():
        # A head's bias is stored whole, so its size bounds what growing the head allocates.
        if max(lesson["classes"]) >= max(stored):
            raise StateFileError(f"task {lesson['task']} names more classes than its head has")
        heads.adapt(TaskDescription(lesson["task"], lesson["classes"]), strategy.device, tree["seed"])
    for task in memory.tasks:
        memory.check(task, heads.slots(task))
    memory.check_coded_blocks()
    _put(strategy, tree)
    for task in memory.tasks if heads.multi_heads else ():
        heads.slots(task).assign({n: v for n, v in memory.state["tasks"][task]["own"].items() if heads.in_head(n)})
    heads.slots(memory.tasks[-1]).assign(strategy.memory.view(memory.tasks[-1]))


def _check_layers(strategy: Any, memory: TaskMemory) -> None:
    live, origin = strategy.heads.slots(0), memory.state["origin"]
    fix = "Build the model as it was when saved"
    if missing := [name for name in origin if name not in live]:
        raise StateFileError(f"this model lacks {', '.join(missing[:5])}. {fix}")
    if extra := [name for name in live if name not in origin]:
        raise StateFileError(f"the file lacks {', '.join(extra[:5])}. {fix}")
    for name, value in origin.items():
        first_fixed_axis = 1 if strategy.heads.in_head(name) else 0
        if value.shape[first_fixed_axis:] != live[name].shape[first_fixed_axis:] or value.dtype != live[name].dtype:
            saved, here = (f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in (value, live[name]))
            raise StateFileError(f"{name} is {saved} there and {here} here. {fix}")
