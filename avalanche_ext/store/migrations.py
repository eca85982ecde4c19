"""Bring the tree of an older file into today's format."""

from collections.abc import Collection
from typing import Any

import torch

_ZERO, _ORIGIN = -1, -2  # what a chain of changes starts from
# Format 1 lists the parts' states without names. Each has a key of its own.
_PART_WITH_KEY = {"samples": "SimilarTasks", "bases": "Bases", "inputs": "OldInputs", "held_out": "BackwardTransfer"}


def migrated(version: int, tree: dict[str, Any], children: Collection[str]) -> dict[str, Any]:
    """`children` names the submodules of the model that the file is opened with."""
    if version == 1:
        tree = _from_format_1(_without_wrappers(tree, children))
    if version <= 3 and tree["training"]:
        parts = tree["training"]["parts"]
        if "Bases" in parts:
            parts["Bases"] = _with_heads(parts["Bases"], tree["training"]["plan"]["roles"], tree["finished"]["tasks"])
        if "OldInputs" in parts:
            parts["OldInputs"] = _with_variances(parts["OldInputs"], len(tree["finished"]["history"]))
    return tree


def _with_heads(state: dict[str, Any], roles: dict[str, str], tasks: Collection[int]) -> dict[str, Any]:
    """Up to format 3, only task 0's head could have bases, and they stood among the layers'."""
    layers = {name: parts for name, parts in state["bases"].items() if roles.get(name) != "head"}
    head = {name: torch.cat(parts, dim=-1) for name, parts in state["bases"].items() if name not in layers and parts}
    return {**state, "bases": layers, "heads": {0: head} if head and 0 in tasks else {}}


def _with_variances(state: dict[str, Any], tasks: int) -> dict[str, Any]:
    """Up to format 3, no mean was kept. The strongest direction holds at least its energy, so leaving that out errs
    towards more protection.
    """

    def per_task(rows: torch.Tensor) -> list[torch.Tensor]:
        return [torch.linalg.svdvals(rows)[:, 1:].square().sum(-1, keepdim=True) / max(1, tasks)] * max(1, tasks)

    return {**state, "variances": {name: per_task(rows) for name, rows in state["inputs"].items()}}


def _from_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    memory, (clock, *scheduled) = tree["memory"], tree["schedule"]
    parts = {name: state for state in tree["plugins"] for key, name in _PART_WITH_KEY.items() if key in state}
    parts["RelatedTasks"] = {"similar": parts.get("SimilarTasks", {}).get("similar", {})}
    history = [{"task": lesson["task"], "classes": lesson["classes"]} for lesson in tree["history"]]
    tasks = {lesson["task"]: {"inputs": _form(lesson), "attributes": {}} for lesson in tree["history"]}
    groups, schedulers = ([held for held in scheduled if ("lr" in held) == is_group] for is_group in (True, False))
    training = {
        "seed": tree["seed"],
        "plan": {**tree["plan"], "pretrained": memory["pretrained"], "initial": memory["origin"]},
        "parts": parts,
        "schedule": {"clock": clock, "optimizer": None, "groups": groups, "schedulers": schedulers},
        "unused_head": tree["unused_head"],
    }
    finished = {"store": _store(memory), "history": history, "tasks": tasks, "attributes": {}, "checks": {}}
    method: dict[str, Any] = {"method": tree["strategy"], "arguments": {}, "version": None}
    return {**method, "finished": {**finished, "router": None}, "training": training}


def _form(lesson: dict[str, Any]) -> dict[str, Any]:
    is_real = "float" in lesson["input_type"]
    return {"tensor": [[2, *lesson["input_shape"]], lesson["input_type"], [] if is_real else [0, 1]]}


def _store(memory: dict[str, Any]) -> dict[str, Any]:
    origin, nodes = memory["origin"], []
    index: dict[tuple[str, int], dict[str, int]] = {}

    def add(*node: Any) -> dict[str, int]:
        nodes.append(list(node))
        return {"node": len(nodes) - 1}

    def change(name: str, last: int) -> dict[str, int] | None:
        chain, at = [], last
        while at >= 0 and (name, at) not in index:
            chain.append(at)
            if (at := memory["changes"][at]["parent"]) >= chain[-1]:
                raise ValueError(f"change {chain[-1]} does not follow from its parent")
        if at == _ORIGIN and (name, at) not in index:
            index[name, at] = add("Exact", origin[name])
        for link in reversed(chain):
            stored, dtype = memory["changes"][link], str(origin[name].dtype).removeprefix("torch.")
            parent = None if stored["parent"] == _ZERO else index[name, stored["parent"]]
            index[name, link] = add("Rounded", parent, stored["shape"], dtype, stored["packed"], None)
        return index[name, last]

    masked = list(memory["masks"][0]["coded"]) if memory["masks"] else []
    tasks = {}
    for task, record in memory["tasks"].items():
        kept: dict[str, Any] = {name: add("Shared", name) for name in memory["shared"]}
        kept |= {name: add("Exact", value) for name, value in record["own"].items()}
        kept |= {name: change(name, last) for name, last in record["changes"].items()}
        for name in masked:
            kept[name] = add("Masked", kept[name], change(name, _ORIGIN) if memory["pretrained"] else None, task, name)
        tasks[task] = {name: node["node"] for name, node in kept.items()}
    masks = {"shapes": {name: list(origin[name].shape) for name in masked}, "groups": memory["masks"]}
    return {"nodes": nodes, "tasks": tasks, "shared": memory["shared"], "masks": masks}


def _without_wrappers(tree: dict[str, Any], children: Collection[str]) -> dict[str, Any]:
    """Format 1 names tensors through DataParallel and torch.compile."""
    wrapper = next(iter(tree["memory"]["origin"])).partition(".")[0]
    if wrapper not in ("module", "_orig_mod") or wrapper in children:
        return tree

    def stripped(node: Any) -> Any:
        if isinstance(node, dict):
            return {stripped(key): stripped(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(stripped, node))
        return f"{node}.".removeprefix(f"{wrapper}.").removesuffix(".") if isinstance(node, str) else node

    return _without_wrappers(stripped(tree), children)
