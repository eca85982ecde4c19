"""What a state file holds, task by task. This needs no model."""

import os
from typing import Any

import torch

from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.inspection.classes import Classes
from avalanche_ext.serving.files import reading
from avalanche_ext.store.encodings import Encoding, Rounded
from avalanche_ext.store.tasks import Store

MAX_CLASSES_SHOWN = 8


def contents(path: str | os.PathLike[str]) -> tuple[str, list[list[str]]]:
    """A sentence about the file, and a table with a row per task."""
    with reading(path, (), torch.device("cpu")) as tree:
        finished = tree["finished"]
        store, tasks = Store.from_tree(finished["store"], torch.device("cpu")), finished["tasks"]
        columns = finished["router"]["columns"] if finished["router"] else {}
        names = {label: str(tasks[label].get("name") or label) for label in store.labels}
        rows, whole, so_far = [["Task", "Classes", "Bytes", "Inherits from", "Forgetting frees"]], store.nbytes(), 0
        for count, label in enumerate(store.labels, start=1):
            routing, before, so_far = stored_bytes(columns.get(label)), so_far, _bytes_of_first(store, count)
            parent = _parent(store, label)
            source = "none" if parent is None else names.get(parent, "a forgotten task")
            freed = whole - store.without(label).nbytes() + routing
            rows.append([names[label], _listed(tasks[label]), f"{so_far - before + routing:,}", source, f"{freed:,}"])
        use = "It can be trained on." if tree["training"] else "It is for inference only."
        frozen = " Its frozen weights come from the model that it is loaded into." * bool(tree.get("frozen"))
        return f"{tree['method']}, with {len(names)} task{'s' * (len(names) != 1)}. {use}{frozen}", rows


def _bytes_of_first(store: Store, count: int) -> int:
    """The first task pays for what all share, and each later one for what it added."""
    first = dict(list(store.tasks.items())[:count])
    # Up to eight tasks' masks are coded together, so each pays an equal part.
    masks = (stored_bytes(g) * len(first.keys() & g["tasks"]) // len(g["tasks"]) for g in store.masks.groups)
    return Store(store.device, first, store.shared).nbytes() + sum(masks)


def _parent(store: Store, label: int) -> int | None:
    """The nearest other task whose rounded changes this one reads, by the number of tensors."""
    parents = [parent for kept in store.tasks[label].values() if (parent := _maker(kept, label)) is not None]
    return max(parents, key=parents.count, default=None)


def _maker(encoding: Encoding, label: int) -> int | None:
    if isinstance(encoding, Rounded) and encoding.made_by not in (label, None):
        return encoding.made_by
    return next((found for part in encoding.inputs() if (found := _maker(part, label)) is not None), None)


def _listed(task: dict[str, Any]) -> str:
    classes = Classes.from_tree(task).titles
    more = f" and {len(classes) - MAX_CLASSES_SHOWN} more" * (len(classes) > MAX_CLASSES_SHOWN)
    return ", ".join(classes[:MAX_CLASSES_SHOWN]) + more if classes else "not named"
