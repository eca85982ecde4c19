"""Finished tasks to and from the tree of a state file, which may leave frozen weights to the model that opens it."""

import hashlib
import math
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from avalanche_ext.core.tree import Values, map_leaves
from avalanche_ext.errors import StateFileError, UnsafeModelError, is_machine_failure, refusal_of
from avalanche_ext.inspection.attributes import set_attributes
from avalanche_ext.inspection.calling import ModelCall
from avalanche_ext.inspection.copies import with_values
from avalanche_ext.inspection.heads import Heads, TaskDescription, grow, unwrapped
from avalanche_ext.inspection.tensors import NamedTensors, copy_of
from avalanche_ext.serving.fingerprints import ANY_MACHINE, is_too_large
from avalanche_ext.serving.finished import FinishedTasks, Outline, Visit
from avalanche_ext.serving.router import Router
from avalanche_ext.store.file import load_tree
from avalanche_ext.store.migrations import migrated
from avalanche_ext.store.tasks import Store

_MARK = "\0frozen "
_FIX = "Build the model as it was when saved"


def as_tree(finished: FinishedTasks) -> dict[str, Any]:
    for task in finished.outlines.keys() - finished.fingerprints.keys():
        finished.record(task)
    return finished.whole_tree()


@contextmanager
def opened(path: str | os.PathLike[str], model: nn.Module, device: torch.device) -> Iterator[dict[str, Any]]:
    """As `reading`, with the frozen weights that the file leaves to `model`."""
    with reading(path, unwrapped(model)._modules, device) as tree:
        yield with_frozen(tree, NamedTensors(unwrapped(model), Heads(model).rename), device)


@contextmanager
def reading(path: str | os.PathLike[str], children: Collection[str], device: torch.device) -> Iterator[dict[str, Any]]:
    """The file's tree, in today's format. Whatever is wrong with it inside the block becomes a StateFileError."""
    try:
        yield migrated(*load_tree(Path(path).expanduser(), device), children)
    except StateFileError as error:
        raise StateFileError(f"Cannot load {path}: {error}.") from error.__cause__
    except OSError as error:
        raise StateFileError(f"Cannot load {path}: {error.strerror}. Check the path.") from None
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, SafetensorError, zlib.error) as error:
        if is_machine_failure(error):
            raise
        raise StateFileError(f"Cannot load {path}: its contents are inconsistent ({error!r}).") from error


def from_tree(tree: dict[str, Any], model: nn.Module, device: torch.device) -> FinishedTasks:
    """`model` gives the code and stays as it is. Its heads grow on a copy, as they grew in training."""
    store, heads = Store.from_tree(tree["store"], device), Heads(with_values(NamedTensors(unwrapped(model)), {}).model)
    heads.model.train()
    history = visits_that_count(tree["history"], store)
    if not store.tasks:  # All were forgotten.
        return assembled(tree, store, model, {})
    _check_sizes(history, store, tree["router"])
    last_visit, outlines = {visit["task"]: visit for visit in history}, {}

    def modules_of(task: int) -> NamedTensors:
        modules = heads.outline(task)
        for attributes in (tree["attributes"], tree["tasks"][task]["attributes"]):
            set_attributes(modules, attributes)
        return modules

    # A large model's tree of modules weighs more than an adapter, so tasks that differ only in values share one.
    alike = [task for task in store.labels if not heads.grows and not tree["tasks"][task]["attributes"]]
    shared = dict.fromkeys(alike, modules_of(alike[0])) if alike else {}
    for visit in history:
        task = visit["task"]
        if heads.grows:
            grow(heads.model, TaskDescription(task, visit["classes"]), device, seed=None)
        if task in store and visit is last_visit[task]:
            outlines[task] = Outline.from_tree(shared.get(task) or modules_of(task), tree["tasks"][task])
            _check_tensors(store, task, outlines[task], heads)
    if extra := [name for name in outlines[store.labels[-1]].model if not any(name in t for t in store.tasks.values())]:
        raise StateFileError(f"the file lacks {', '.join(extra[:5])}. {_FIX}")
    store.check_coded_blocks()
    checks = {task: None if is_too_large(outlines[task].inputs) else check for task, check in tree["checks"].items()}
    finished = assembled(tree | {"history": history, "checks": checks}, store, model, outlines)
    for task in store.labels:
        if task in checks and refusal_of(partial(finished.verify, task)) is None:
            continue
        try:
            finished.verify(task, ANY_MACHINE)
        except UnsafeModelError as error:
            message = f"task {task} gave other logits than this model's code gives. {_FIX}"
            raise StateFileError(message) from error.__cause__
        finished.record(task)  # as this machine rounds
    return finished


def assembled(tree: dict[str, Any], store: Store, model: nn.Module, outlines: dict[int, Outline]) -> FinishedTasks:
    router = tree["router"] and Router(**tree["router"])
    rest = tree["history"], tree["attributes"], tree["checks"], router, tree.get("labels_used", 0)
    return FinishedTasks(store, ModelCall(model), outlines, *rest)


def visits_that_count(history: list[Visit], store: Store) -> list[Visit]:
    """A forgotten task's classes have made a single growing head wider. That matters only to tasks that came later."""
    last = max((at for at, visit in enumerate(history) if visit["task"] in store), default=-1)
    return [visit if at <= last else Visit(task=visit["task"], classes=[0]) for at, visit in enumerate(history)]


def _check_sizes(history: list[Visit], store: Store, router: dict[str, Any] | None) -> None:
    """A size that the file declares must be backed by data in the file, before anything is allocated for it."""
    store.check_declared_sizes()
    largest = max(math.prod(encoding.form(store)[0]) for kept in store.tasks.values() for encoding in kept.values())
    for visit in history:
        if max(visit["classes"], default=0) > largest:  # A head is stored with a row per class.
            raise StateFileError(f"task {visit['task']} names more classes than its head has")
    if router is not None:
        how, columns = router["features"], router["columns"].values()
        is_wrong = how["kind"] != "patches" and any(how["size"] != each["weights"].shape[1] for each in columns)
        if is_wrong or any(each["outputs"] > largest for each in columns):
            raise StateFileError("its router declares other sizes than it has")


def _check_tensors(store: Store, task: int, outline: Outline, heads: Heads) -> None:
    """A head may have grown since, and a buffer may be resized by its layer. If a layer was replaced between tasks,
    the model may have it in any of the shapes that it has had. A head may have been sized to a task's own classes.
    """
    model = outline.model
    if missing := [name for name in store.tasks[task] if name not in model]:
        raise StateFileError(f"this model lacks {', '.join(missing[:5])}. {_FIX}")
    for name, encoding in store.tasks[task].items():
        (shape, dtype), here = encoding.form(store), list(model[name].shape)
        has_grown = heads.in_head(name) and shape[:1] <= here[:1] and shape[1:] == here[1:]
        others = (kept[name].form(store)[0] for kept in store.tasks.values() if name in kept)
        has_own_classes = outline.classes.labels and shape[1:] == here[1:]
        fits = shape == here or has_grown or has_own_classes or name in model.buffers or here in others
        if dtype != model[name].dtype or not fits:
            there = f"{tuple(shape)} {dtype}"
            raise StateFileError(f"{name} is {there} there and {tuple(here)} {model[name].dtype} here. {_FIX}")


def without_frozen(tree: dict[str, Any], frozen: Values) -> dict[str, Any]:
    names = {id(value): _MARK + name for name, value in frozen.items()}
    checksums = {name: _checksum(name, value) for name, value in frozen.items()}
    return map_leaves(tree, lambda leaf: names.get(id(leaf), leaf)) | {"frozen": checksums}


def with_frozen(tree: dict[str, Any], model: Mapping[str, Tensor], device: torch.device) -> dict[str, Any]:
    named = tree.get("frozen", {})
    if missing := [name for name in named if name not in model]:
        raise StateFileError(f"this model has no {missing[0]}. Build it as it was when saved, with the same adapters")
    if other := [name for name in named if _checksum(name, model[name]) != named[name]]:
        more = f" and {len(other) - 3} more" if len(other) > 3 else ""
        raise StateFileError(
            f"it was saved without its frozen weights, and this model has others for {', '.join(other[:3])}{more}. "
            "Load the same pretrained weights, in the same type"
        )
    values = {_MARK + name: copy_of(model[name]).to(device) for name in named}
    return map_leaves(tree, lambda leaf: values.get(leaf, leaf) if isinstance(leaf, str) else leaf) if named else tree


def _checksum(name: str, value: Tensor) -> str:
    digest = hashlib.sha256(repr((list(value.shape), value.dtype)).encode())
    if ".original_module." not in name:  # PEFT never calls the untrained head that it replaces.
        digest.update(value.detach().to("cpu", copy=True).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
