"""Refuse what a method cannot work with, before any training."""

from avalanche.training.templates import SupervisedTemplate

from avalanche_ext.errors import InputError
from avalanche_ext.training.host import Host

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
