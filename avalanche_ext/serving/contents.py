"""What a state file holds, task by task. This needs no model."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from avalanche_ext.core.tree import leaf_sizes, stored_bytes
from avalanche_ext.inspection.classes import Classes
from avalanche_ext.serving.files import reading
from avalanche_ext.store.encodings import Encoding, Rounded
from avalanche_ext.store.masks import Masks
from avalanche_ext.store.tasks import Store

MAX_CLASSES_SHOWN = 8


def contents(path: str | os.PathLike[str]) -> tuple[str, list[list[str]]]:
    """A sentence about the file, and a table with a row per task."""
    with reading(path, (), torch.device("cpu")) as tree:
        finished = tree["finished"]
        store, tasks = Store.from_tree(finished["store"], torch.device("cpu")), finished["tasks"]
        columns = finished["router"]["columns"] if finished["router"] else {}
        names = {label: str(tasks[label].get("name") or label) for label in store.labels}
        rows = [["Task", "Classes", "Bytes", "Inherits from", "Forgetting frees"]]
        for label, added, freed in _bytes_by_task(store):
            routing, parent = stored_bytes(columns.get(label)), _parent(store, label)
            source = "none" if parent is None else names.get(parent, "a forgotten task")
            rows.append([names[label], _listed(tasks[label]), f"{added + routing:,}", source, f"{freed + routing:,}"])
        use = "It can be trained on." if tree["training"] else "It is for inference only."
        frozen = " Its frozen weights come from the model that it is loaded into." * bool(tree.get("frozen"))
        return f"{tree['method']}, with {len(names)} task{'s' * (len(names) != 1)}. {use}{frozen}", rows


def _bytes_by_task(store: Store) -> Iterator[tuple[int, int, int]]:
    """What each task added, and what only it reads. The first pays for what all share."""
    read = {t: leaf_sizes(Store(store.device, {t: kept}, store.shared).tree()) for t, kept in store.tasks.items()}
    readers, paid = Counter(leaf for sizes in read.values() for leaf in sizes), set[int]()
    groups = {task: group for group in store.masks.groups for task in group["tasks"]}
    for label, sizes in read.items():
        added = sum(size for leaf, size in sizes.items() if leaf not in paid)
        freed = sum(size for leaf, size in sizes.items() if readers[leaf] == 1)
        if group := groups.get(label):  # Up to eight tasks' masks are coded together, so each pays an equal part.
            masks, place = Masks(store.masks.shapes, [group]), group["tasks"].index(label)
            added += (masks.nbytes() + place) // len(group["tasks"])
            freed += masks.nbytes() - masks.without(label).nbytes()
        paid.update(sizes)
        yield label, added, freed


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
