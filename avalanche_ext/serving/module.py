"""`avalanche_ext.load`: one module that answers for every finished task."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from avalanche_ext.core.tree import map_leaves
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.classes import Label
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.serving import files, generation
from avalanche_ext.serving.export import standalone
from avalanche_ext.serving.finished import FinishedTasks
from avalanche_ext.serving.router import Router
from avalanche_ext.store.tasks import Store


def load(path: str | os.PathLike[str], model: nn.Module) -> "TaskModels":
    """The tasks that a strategy or plugin saved, on `model`'s device. `model` gives the code, and is not changed."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    with files.opened(path, model, device) as tree:
        return TaskModels(files.from_tree(tree["finished"], model, device)).eval()


class TaskModels(nn.Module):
    """`module(x, task)` gives logits, under one task or one per row. Tasks that were trained with `infer_task` also
    answer `module(x)`. It is safe from many threads.
    """

    def __init__(self, finished: FinishedTasks) -> None:
        super().__init__()
        self._finished = finished

    def finished_tasks(self) -> list[Any]:
        """Their names or, where they have none, their numbers. The latest comes last."""
        return self._finished.names()

    def classes(self, task: Label | None = None) -> list[Any]:
        """What each column of a task's logits stands for. With no task, those of `module(x)`."""
        return self._finished.classes(task)

    def generate(self, *args: Any, task: Label | None = None, **kwargs: Any) -> Any:
        """The `generate` of a Hugging Face model, with one task's weights. With no task, each prompt's is found."""
        if task is None and len(self._finished.store.labels) != 1:
            return generation.generate_routed(self._finished, *args, **kwargs)
        return generation.generate(self._finished, self._finished.label(task), *args, **kwargs)

    def export(self, task: Label | None = None) -> nn.Module:
        """One task as a plain module in evaluation mode, which needs neither this package nor Avalanche."""
        return standalone(self._finished, self._finished.label(task))

    def forward(self, x: Nest, task: object = None) -> Tensor:
        return self._finished.predict(x, task)

    def task_probabilities(self, x: Nest) -> Tensor:
        return self._finished.task_probabilities(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The weights are no parameters, so `to` has to move them here."""
        store = self._finished.store
        moved = fn(torch.empty(0, device=store.device))
        if moved.dtype != torch.get_default_dtype():
            raise InputError("Loaded tasks keep the type that they were trained in. Call them inside torch.autocast.")
        if moved.device != store.device:
            copies: dict[int, Tensor] = {}

            def move(leaf: object) -> object:
                return copies.setdefault(id(leaf), leaf.to(moved.device)) if isinstance(leaf, Tensor) else leaf

            tree = map_leaves(self._finished.tree(), move)
            store, router = Store.from_tree(tree["store"], moved.device), tree["router"] and Router(**tree["router"])
            self._finished = replace(self._finished, store=store, router=router, fingerprints={})
        return self
