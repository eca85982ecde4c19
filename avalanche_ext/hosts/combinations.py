"""Refuse what a method cannot work with, before any training."""

import warnings
from typing import Any

from avalanche.benchmarks.scenarios import OnlineCLExperience
from avalanche.training.templates import SupervisedTemplate

from avalanche_ext.datasets.experiences import classes, task_labels
from avalanche_ext.engine.attempt import Naming
from avalanche_ext.errors import InputError
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.hosts.ranks import Ranks
from avalanche_ext.inspection.classes import Classes
from avalanche_ext.serving.finished import FinishedTasks

MIN_EXPERIENCE = 50
_PLUGINS = {
    "CWRStarPlugin": "it rewrites the head before each evaluation",
    "GDumbPlugin": "it trains a new model on its buffer in place of each task",
    "PackNetPlugin": "it has masks of its own. examples/own_method.py builds PackNet from our parts",
}


def check_combination(method: object, kind: type, strategy: Any) -> None:
    """Refuses a strategy or a plugin that the method cannot work with. `kind` is the base class of all methods."""
    name = type(method).__name__
    if not isinstance(strategy, SupervisedTemplate):
        raise InputError(f"{name} needs a SupervisedTemplate, such as Naive, and {type(strategy).__name__} is none.")
    if Ranks(strategy.model).count > 1 and not isinstance(strategy, Loop):
        raise InputError(f"On several processes, use the strategy {name.removesuffix('Plugin')} in place of {name}.")
    for step in ("train", "training_epoch", "forward"):
        own = getattr(type(strategy), step)
        if own is not getattr(SupervisedTemplate, step) and own.__module__.startswith("avalanche."):
            raise InputError(
                f"{name} cannot work on {type(strategy).__name__}, which has a `{step}` of its own. Use it on a "
                "strategy that only adds plugins, such as Naive, Replay, EWC or LwF."
            )
    for plugin in strategy.plugins:
        other = type(plugin).__name__
        if isinstance(plugin, kind) and plugin is not method:
            raise InputError(f"{name} and {other} would both own the weights. Use one, with `extra_parts` to combine.")
        if other in _PLUGINS and type(plugin).__module__.startswith("avalanche."):
            raise InputError(f"{name} cannot work with {other}: {_PLUGINS[other]}.")


def announce_router(method: object) -> None:
    name = type(method).__name__.removesuffix("Plugin")
    warnings.warn(
        f"This stream has no task labels, so {name} makes each experience a task, and a router finds each input's "
        "task. The router is avalanche_ext's addition, and no part of a published method. Pass infer_task=True to "
        "silence this, or build the benchmark with return_task_id=True to use task labels.",
        stacklevel=2,
    )


def require_no_task_label(method: object, experience: Any) -> None:
    """The user has not asked for the router, and so would not expect a label to be ignored."""
    if labels := [label for label in task_labels(experience) if label]:
        raise InputError(
            f"This experience has the task label {labels[0]}, but {type(method).__name__} began on a stream without "
            "any, and numbers its tasks itself. Build it with infer_task=True to ignore labels, or with "
            "infer_task=False to follow them."
        )


def require_one_model(protected: int | None, label: int) -> None:
    if protected not in (None, label):
        raise InputError(
            "This strategy protects one model, so it takes no other task. Leave out the task, or its label. For "
            "separate tasks, build a strategy on export(), and do not call protect()."
        )


def check_experience(method: Any, strategy: Any, unlabelled: bool, infers_task: bool) -> None:
    """`unlabelled` is true for a further experience of a stream without task labels."""
    name, experience = type(method).__name__.removesuffix("Plugin"), strategy.experience
    if unlabelled and not method.can_be_one_network:
        raise InputError(
            f"{name} needs task labels, but this is a second experience with label 0. Give the strategy "
            "infer_task=True to do without labels, build the benchmark with return_task_id=True, or give the strategy "
            "allow_revisit=True to train task 0 further."
        )
    # A projecting method closes each experience's input directions, so tiny ones fill it before it has learnt.
    cause = f"{name} protects each experience once it ends, and so cannot learn"
    if (method.can_be_one_network or infers_task) and isinstance(experience, OnlineCLExperience):
        raise InputError(f"{cause} from an online stream. Train on the experiences that it was split from.")
    if unlabelled and len(experience.dataset) < MIN_EXPERIENCE and strategy.train_epochs == 1:
        warnings.warn(
            f"{cause} much from one pass over a few samples. Join experiences into larger ones.", stacklevel=2
        )
    known = getattr(experience, "previous_classes", None) if unlabelled else None
    if known and set(getattr(experience, "classes_in_this_experience", ())) - set(known):
        warnings.warn(
            "Without task labels the head is protected too, so new classes are hardly learnt. Pass infer_task=True.",
            stacklevel=2,
        )


def warn_of_training_again(method: Any, label: int | str, experience: Any, unlabelled: bool) -> None:
    """A stream without labels is one task by design. But if another stream starts, its data was hardly meant so."""
    if not unlabelled or experience.logging().current_experience == 0:
        effect = "changes its outputs"
        if method.can_be_one_network:
            effect = "protects its earlier data, and so learns little from inputs like those"
        warnings.warn(
            f"Task {label!r} is finished, and is now trained further, which {effect}. A new task needs a name or "
            "label that is not among finished_tasks(). If you mean this, build the strategy with allow_revisit=True.",
            stacklevel=2,
        )


def naming_in_stream(finished: FinishedTasks, label: int, experience: Any, is_routed: bool) -> Naming:
    """A stream's class ids are columns. So it can go on from tasks of `learn` only if theirs are, too."""
    outline = finished.outlines.get(label)
    known = finished.shared_classes() if is_routed else outline.classes if outline else Classes()
    if outline is not None and outline.name is not None:
        raise InputError(
            f"This experience has the label {label}, which is the number of the task {outline.name!r}. Give it an "
            f"unused label, or train that task further with learn(dataset, task={outline.name!r})."
        )
    if not known.are_numbered:
        raise InputError(
            f"The logits stand for the classes {list(known.labels[:10])}, so a stream's labels would be misread. Train "
            "with learn() instead."
        )
    return Naming(None, known.extended(range(1 + max(classes(experience), default=0))) if known.labels else known)
