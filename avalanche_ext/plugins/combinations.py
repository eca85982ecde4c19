"""Refuse what a method cannot work with, before any training."""

import warnings

from avalanche.benchmarks.scenarios import OnlineCLExperience
from avalanche.training.templates import SupervisedTemplate

from avalanche_ext.errors import InputError
from avalanche_ext.training.host import Host
from avalanche_ext.training.loop import Loop
from avalanche_ext.training.ranks import Ranks

MIN_EXPERIENCE = 50
_PLUGINS = {
    "CWRStarPlugin": "it rewrites the head before each evaluation",
    "GDumbPlugin": "it trains a new model on its buffer in place of each task",
    "PackNetPlugin": "it has masks of its own. examples/own_method.py builds PackNet from our parts",
}


def check_combination(method: object, kind: type, strategy: Host) -> None:
    """`kind` is the class that all methods share."""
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


def check_experience_size(method: object, strategy: Host, unlabelled: bool) -> None:
    """A projecting method closes each experience's input directions, so tiny ones fill it before it has learnt."""
    cause = f"{type(method).__name__.removesuffix('Plugin')} protects each experience once it ends, and so cannot learn"
    if isinstance(strategy.experience, OnlineCLExperience):
        raise InputError(f"{cause} from an online stream. Train on the experiences that it was split from.")
    if unlabelled and len(strategy.experience.dataset) < MIN_EXPERIENCE and strategy.train_epochs == 1:
        warnings.warn(
            f"{cause} much from one pass over a few samples. Join experiences into larger ones.", stacklevel=2
        )


def warn_of_new_classes(experience: object) -> None:
    """For a stream that a projecting method takes as one task."""
    known = getattr(experience, "previous_classes", None)
    if known and set(getattr(experience, "classes_in_this_experience", ())) - set(known):
        warnings.warn(
            "Without task labels the head is protected too, so new classes are hardly learnt. Pass infer_task=True.",
            stacklevel=2,
        )
