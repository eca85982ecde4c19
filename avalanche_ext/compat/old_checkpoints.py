"""Open the files that Avalanche's `save_checkpoint` wrote under versions 0.1 and 0.2.

They are pickles of objects whose classes no longer exist. `RemovedModules` gives the unpickler an empty stand-in for
each, and the functions below turn the stand-ins' attributes into what a strategy pickles today.
"""

import dis
import sys
import traceback
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from avalanche_ext.compat.pickling import public_class
from avalanche_ext.errors import StateFileError

_REMOVED = {
    "compat": "batches heads loop optimizers",
    "core": "memory slots",
    "evaluation": "accuracy",
    "parts": "backward_transfer bases detector distillation fixed_tensors flat_minima fresh_statistics held_out "
    "old_inputs orthogonal own_parts part rehearsal related rounded_changes routing similarity_loss starts subnetworks",
    "plugins": "backward_transfer blend callbacks dead_network detector dispatch flat_minima fresh_statistics held_out "
    "learner lifecycle masking method orthogonal part_list projecting rounded_changes separate starts subnetworks",
    "strategies": ". base gpm methods one osn osn_plus stil stil_plus wsn",
    "training": ". batches loop optimizers runner scaling",
}
# Version 0.1 kept a method's arguments in its plugins: by plugin, each argument and the attribute that held it.
_ARGUMENTS_OF_0_1 = {
    "BackwardTransfer": "backward_transfer=enabled",
    "BestStart": "forward_transfer=enabled",
    "BlendWithParent": "blend=enabled",
    "EarlyStopping": "patience",
    "FlatMinima": "rho mixup_weight mixup_alpha",
    "FreshOrWarmStart": "warm_start=warm",
    "HeadFromNearestTask": "transfer_head=enabled",
    "OrthogonalSteps": "energy basis_samples similarity_loss=loss_weight open_similar",
    "RefreshStatistics": "refresh_statistics=enabled",
    "RoundedChanges": "task_bytes",
    "SimilarTasks": "kept_samples=samples similarity_rule=rule similarity_threshold=threshold layer_wise",
    "Subnetworks": "density score_lr shared_fraction energy basis_samples",
}


class RemovedModules:
    """An import finder. It is asked last, and answers only an unpickler, and for this package's removed modules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, package, module = [*name.split("."), ".", "."][:3]
        is_removed = root == "avalanche_ext" and module in _REMOVED.get(package, "").split()
        is_removed = is_removed and not _is_imported_by_a_program()
        return ModuleSpec(name, self, is_package=module == ".") if is_removed else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _successor


def _is_imported_by_a_program() -> bool:
    """An unpickler uses neither the import statement nor importlib's functions."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    caller = next(frame for frame in frames if "importlib._bootstrap" not in frame.f_code.co_filename)
    is_statement = dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("IMPORT_NAME", "IMPORT_FROM")
    return is_statement or caller.f_globals.get("__name__", "").startswith("importlib")


def _successor(name: str) -> Any:
    if name.startswith("__") or _is_imported_by_a_program():
        raise AttributeError(name)
    if name == "permute_pixels":  # A stream's samples may be in a replay buffer.
        return import_module("avalanche_ext.datasets.batches").permute_pixels
    return public_class(name) or _StandInType(name, (_StandIn,), {})


class _StandInType(type):
    def __getattr__(cls, name: str) -> Any:
        """Pickles also name methods of the removed classes. None is ever called."""
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_: None


class _StandIn:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


def plugin_from_0_2(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a MethodPlugin as it is pickled today."""
    parts, learner = state.pop("_parts")._parts, state.pop("_learner")
    if learner is None:
        return state
    _require_between_tasks(learner._opened)
    finished = learner.finished
    states = {name: part.state for name, part in parts.items() if part.state}
    tree = {"finished": finished.whole_tree(), "training": {"plan": learner.plan, "parts": states}}
    outlines = {task: outline.model.model for task, outline in finished.outlines.items()}
    model = _as_built(learner.runner.heads._as_built, learner._groups) | {"attributes": learner.as_built}
    saved = {"format": 2, "tree": tree, "model": learner.heads.model, "device": finished.store.device}
    return state | {"_strategy": learner.strategy, "_saved": saved | model | {"outlines": outlines}}


def strategy_from_0_1(strategy: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The state of a ContinualStrategy as it is pickled today. Version 0.1 had no MethodPlugin, so one is built."""
    _require_between_tasks(state.pop("task"))
    old_plugins, (memory,) = state.pop("method_plugins"), state.pop("memory").arguments
    given = {name: state.pop(name) for name in ("pretrained", "allow_revisit")}
    given |= {"centred": False, "infer_task": False}
    for plugin in old_plugins:
        for pair in _ARGUMENTS_OF_0_1.get(type(plugin).__name__, "").split():
            given[pair.partition("=")[0]] = vars(plugin)[pair.rpartition("=")[2]]
    known = strategy.plugin_type.__dataclass_fields__
    tree = {"strategy": None, "seed": None, "schedule": [{}], "unused_head": {}, "memory": memory}
    tree |= {name: state.pop(name) for name in ("history", "plan")}
    tree["plugins"] = [plugin.state for plugin in old_plugins if plugin.state]
    saved = {"format": 1, "tree": tree, "model": state["model"], "device": state["device"], "outlines": None}
    saved |= _as_built(state.pop("heads")._ungrown, state.pop("_groups")) | {"attributes": None}
    method = strategy.plugin_type(**{name: value for name, value in given.items() if name in known})
    method._unpickle_engine(strategy, saved if tree["history"] else None)
    users = [p for p in state["plugins"] if not isinstance(p, _StandIn) and not any(p is old for old in old_plugins)]
    return state | {"method": method, "plugins": [method, *users]}


def _as_built(heads: list[Any], groups: Any) -> dict[str, Any]:
    return {"heads": [head._attributes for head in heads], "groups": (groups._groups, groups._installed)}


def _require_between_tasks(task: object) -> None:
    if task is not None:
        raise StateFileError(
            "This checkpoint was taken in the middle of a task by an earlier version. Load it with that version, and "
            "call save(), which keeps the finished tasks."
        )
