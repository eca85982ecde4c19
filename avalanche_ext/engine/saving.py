"""A method's progress to and from a state file or a pickle. store/__init__.py describes the format."""

import os
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

from avalanche_ext.core.tree import Values
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.optimizers import ParameterGroups
from avalanche_ext.engine.part import PartList
from avalanche_ext.engine.progress import ModelBackup, Progress, show_latest_task
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.engine.state_files import require_samples, with_samples
from avalanche_ext.errors import InputError, StateFileError
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.structure import Structure
from avalanche_ext.inspection.tensors import NamedTensors
from avalanche_ext.serving import files
from avalanche_ext.serving.files import without_frozen
from avalanche_ext.serving.finished import FinishedTasks, Outline
from avalanche_ext.store.file import FORMAT, digest_in
from avalanche_ext.store.migrations import migrated
from avalanche_ext.store.tasks import Store

PathLike = str | os.PathLike[str]


def save(
    engine: Engine,
    method: str,
    arguments: dict[str, Any],
    path: PathLike,
    inference_only: bool,
    frozen_weights: bool,
    overwrite: bool,
) -> None:
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"Cannot save to {path}: it is a folder. Give a file name.")
    progress = engine.progress()
    require_samples(None if inference_only else progress.plan, "save more than inference_only")
    tree = {
        "method": method,
        "arguments": arguments,
        "version": version("avalanche-ext"),
        "finished": files.as_tree(progress.finished),
        "training": None if inference_only or progress.plan is None else progress.training_tree(),
    }
    _require_loadable(engine, progress.finished, tree["finished"])
    engine.files.write(tree if frozen_weights else without_frozen(tree, _as_built(progress)), target, overwrite)


def _require_loadable(engine: Engine, finished: FinishedTasks, tree: Any) -> None:
    """A file is opened with one model for all tasks. If layers were replaced, we try that before the old file goes."""

    def layers(model: NamedTensors) -> set[tuple[str, type]]:
        return {(name, type(module)) for name, module in model.modules.items()}

    last = set().union(*(layers(finished.outlines[task].model) for task in finished.store.labels[-1:]))
    if all(layers(outline.model) <= last for outline in finished.outlines.values()):
        return
    live = Structure(engine.heads.model)
    try:
        engine.heads.shrink()  # Loading grows the heads again.
        files.from_tree(tree, engine.heads.model, engine.runner.device)
    except StateFileError as error:
        raise InputError(
            f"Nothing was saved, because the model has changed between tasks, and the file could not be loaded: "
            f"{str(error).partition('. ')[0]}. Keep the old layers in the model, or use Avalanche's save_checkpoint."
        ) from None
    finally:
        live.restore()


def _as_built(progress: Progress) -> Values:
    """The frozen weights and the buffers that no task has changed, which a newly built model has too."""
    store, plan = progress.finished.store, progress.plan
    if plan is not None:
        initial, roles = plan["initial"], plan["roles"]

        def is_unchanged(name: str) -> bool:
            return all(getattr(kept.get(name), "value", None) is initial[name] for kept in store.tasks.values())

        fixed = [n for n, role in roles.items() if role == Role.FROZEN or (role == Role.BUFFER and is_unchanged(n))]
        return {name: initial[name] for name in fixed}
    if not store.tasks:
        return {}
    parameters = progress.finished.outlines[store.labels[0]].model.parameters
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    return {name: value for name, value in store.values(store.labels[0]).items() if name in frozen}


def load(engine: Engine, method: str, arguments: dict[str, Any], path: PathLike) -> None:
    heads, device, before = engine.heads, engine.runner.device, engine.progress()
    backup = ModelBackup(heads, before, (before.finished.store.labels or [0])[-1])
    source = Path(path).expanduser().resolve()
    # First, so that a save during the load counts as a change.
    digest = digest_in(source) if source.is_file() else None
    try:
        with files.opened(path, heads.model, device) as tree:
            if tree["method"] != method:
                raise StateFileError(f"it holds a {tree['method']}, not a {method}. Build that strategy")
            _require_same_routing(tree["finished"], engine.infer_task)
            heads.shrink()
            engine.restore_head_size()
            finished = files.from_tree(tree["finished"], heads.model, device)
            training = tree["training"] or {**before.training_tree(), "plan": None, "parts": {}, "unused_head": {}}
            engine.restore(progress := Progress(finished, **with_samples(training, source, device)))
            show_latest_task(heads, progress)
    except BaseException:
        engine.restore(before)
        backup.restore()
        raise
    engine.files.seen[source] = digest
    for name, first in finished.attributes.items():
        engine.as_built[name] = engine.as_built.get(name, {}) | first
    saved = {key: value for key, value in tree["arguments"].items() if tree["training"] and key != "infer_task"}
    if differing := [f"{key}={saved[key]!r}" for key in arguments if saved.get(key, arguments[key]) != arguments[key]]:
        warnings.warn(
            f"{path} was trained with {', '.join(differing)}. This {method} keeps its own arguments.", stacklevel=3
        )


def _require_same_routing(finished: dict[str, Any], infer_task: bool | None) -> None:
    if finished["history"] and infer_task not in (None, finished["router"] is not None):
        raise StateFileError(f"it was trained with infer_task={not infer_task}. Build the strategy with the same")


def to_pickle(engine: Engine) -> dict[str, Any]:
    """The tree of a state file, which names no class of this package.

    A file is loaded into a newly built model, but a pickle comes with the trained one. So it also says how that model
    was built, and what it looked like under each task. The schedule is pickled with the strategy.
    """
    finished, training = engine.finished, {"plan": engine.plan, "parts": engine.parts.states()}
    return {
        "format": FORMAT,
        "tree": {"finished": files.as_tree(finished), "training": training},
        "model": engine.heads.model,
        "device": engine.runner.device,
        "outlines": {task: outline.model.model for task, outline in finished.outlines.items()},
        "heads": [structure.records for structure in engine.heads.as_built],
        "attributes": engine.as_built,
        "groups": (engine.groups.by_name, engine.groups.installed),
    }


def from_pickle(saved: dict[str, Any], parts: PartList, infer_task: bool | None) -> Engine:
    if saved["format"] > FORMAT:
        raise StateFileError(f"This checkpoint has the newer format {saved['format']}. Upgrade avalanche-ext.")
    model, device = saved["model"], saved["device"]
    engine = Engine(ModelRunner(model, device), parts, ParameterGroups(*saved["groups"]), infer_task)
    for structure, records in zip(engine.heads.as_built, saved["heads"], strict=False):
        structure.records = records
    tree = migrated(saved["format"], saved["tree"], engine.heads.model._modules)
    if saved["outlines"] is None:  # Version 0.1 kept none.
        engine.finished = files.from_tree(tree["finished"], model, device)
    else:
        outlines = {
            task: Outline.from_tree(NamedTensors(module, engine.heads.rename), tree["finished"]["tasks"][task])
            for task, module in saved["outlines"].items()
        }
        store = Store.from_tree(tree["finished"]["store"], device)
        engine.finished, engine.as_built = (
            files.assembled(tree["finished"], store, model, outlines),
            saved["attributes"],
        )
    engine.plan = tree["training"]["plan"]
    parts.restore(tree["training"]["parts"])
    return engine
