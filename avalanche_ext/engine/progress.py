"""All that a method has learnt, and how the live model is set to it: after loading, forgetting or a failed task."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from avalanche_ext.core.batched import equal_names
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.head_size import resize
from avalanche_ext.engine.part import States
from avalanche_ext.inspection.attributes import set_attributes
from avalanche_ext.inspection.heads import Heads, TaskDescription, grow
from avalanche_ext.inspection.roles import Plan
from avalanche_ext.inspection.structure import Structure
from avalanche_ext.inspection.tensors import copy_of, owner
from avalanche_ext.serving.files import visits_that_count
from avalanche_ext.serving.finished import FinishedTasks


@dataclass(frozen=True)
class Progress:
    finished: FinishedTasks
    plan: Plan | None  # None before the first task, and after loading a file that is only for inference
    parts: States
    schedule: dict[str, Any]
    seed: int
    unused_head: Values

    def training_tree(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "finished"}

    def finished_without(self, label: int, heads: Heads) -> FinishedTasks:
        """Shared weights that no other task's mask uses go back to their initial values, or to zero without those."""
        store, history, freed = self.finished.store.without(label), self.finished.history, {}
        for name in store.masks.shapes.keys() & store.shared.keys():
            initial = self.plan["initial"][name] if self.plan else 0
            freed[name] = store.shared[name].where(store.masks.union(name).to(store.device), initial)
        store = replace(store, shared={**store.shared, **freed})
        # A single growing head owes its size to every task, so there the visits stay.
        if heads.multi_heads or not heads.grows or not store.tasks:
            history = [visit for visit in history if visit["task"] in store]
        return replace(self.finished.without(label, store), history=visits_that_count(history, store))


def unused_head(heads: Heads, finished: FinishedTasks) -> Values:
    """A multi-head classifier is built with a head for task 0, which is not drawn from our seed."""
    if not heads.multi_heads or 0 in finished:
        return {}
    return {name: value.detach().clone() for name, value in heads.tensors(0).items() if heads.in_head(name)}


def reset_model(heads: Heads, progress: Progress, forgotten: int) -> None:
    """Takes the live model back to its heads as built and its initial weights, so nothing of a task stays in it."""
    heads.shrink()
    if progress.plan is not None:
        heads.tensors(0).assign({name: v for name, v in progress.plan["initial"].items() if not heads.in_head(name)})
    if forgotten == 0 or not heads.multi_heads:  # The head that the model was built with may hold what the task learnt.
        with private_randomness(progress.finished.store.device, progress.seed, "head", forgotten):
            for name, module in heads.tensors(0).modules.items():
                if heads.in_head(f"{name}.") and isinstance(module, nn.Linear):
                    module.reset_parameters()


def show_latest_task(heads: Heads, progress: Progress) -> None:
    """Makes the live model, whose heads must be as built, what it was after the last task."""
    finished, store, was_training = progress.finished, progress.finished.store, heads.model.training
    heads.model.train()  # Values are stored as training holds them.
    heads.tensors(0).assign(progress.unused_head)
    for visit in finished.history if heads.grows else ():
        grow(heads.model, TaskDescription(visit["task"], visit["classes"]), store.device, progress.seed)
    for task in store.labels[-1:]:
        _resize_fitted_head(heads, finished, task)
    for task in store.labels if heads.multi_heads else store.labels[-1:]:
        live, is_latest = heads.tensors(task), task == store.labels[-1]
        # Growing has rebuilt the heads' buffers, which may cover a forgotten task's classes too.
        names = [name for name in live if (name in live.parameters if heads.in_head(name) else is_latest)]
        live.assign({name: store.value(store.tasks[task][name]) for name in names if name in store.tasks[task]})
    for task in store.labels[-1:]:
        for attributes in (finished.attributes, finished.outlines[task].attributes):
            set_attributes(heads.tensors(task), attributes)
    heads.model.train(was_training)


def _resize_fitted_head(heads: Heads, finished: FinishedTasks, task: int) -> None:
    """If tasks have classes of their own, the live head takes this task's size."""
    if heads.grows or not any(outline.classes.labels for outline in finished.outlines.values()):
        return
    live, stored = heads.tensors(task), finished.store.tasks[task]
    for name in live.parameters.keys() & stored.keys():
        layer, shape = live.modules[owner(name)], stored[name].form(finished.store)[0]
        if type(layer) is nn.Linear and len(shape) == 2 and shape[0] != len(layer.weight):
            with private_randomness(finished.store.device):
                titles = finished.outlines[task].classes.titles
                resize(live, name, titles if len(titles) == shape[0] else range(shape[0]))


class ModelBackup:
    """The live model's structure, and the values that training `task` may change."""

    def __init__(self, heads: Heads, progress: Progress, task: int) -> None:
        self._heads, self._task, self._unused_head = heads, task, progress.unused_head
        self._structure, live, store = Structure(heads.model), heads.tensors(task), progress.finished.store
        # The live model is usually as the last task was stored, and needs no second copy.
        stored = store.values(store.labels[-1]) if store.labels else {}
        values = {} if any(map(nn.parameter.is_lazy, live.values())) else dict(live)
        unchanged = equal_names(values, stored)
        self._values = {name: stored[name] if name in unchanged else copy_of(live[name]) for name in values}

    def restore(self) -> None:
        self._structure.restore()
        self._heads.tensors(self._task).assign(self._values)
        self._heads.tensors(0).assign(self._unused_head)
