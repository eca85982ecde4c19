"""What a plugin must change in one of Avalanche's own strategies, such as Naive.

Our strategies override these methods. A plugin cannot, so it wraps them on the strategy object. Each wrapper gets the
method that it stands for.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from avalanche_ext.compat.overrides import is_users
from avalanche_ext.datasets.collating import as_batch
from avalanche_ext.hosts.dispatch import Dispatcher
from avalanche_ext.inspection.heads import TaskDescription, grow
from avalanche_ext.inspection.nests import to_device

Context = Callable[[], AbstractContextManager[None]]


def wrappers_for(dispatcher: Dispatcher, undoing_on_error: Context) -> dict[str, Callable[..., Any]]:
    host = dispatcher.host
    strategy, runner = host.strategy, host.runner

    def model_adaptation(adapt: Callable[..., nn.Module], *args: Any) -> nn.Module:
        """Evaluation grows no head. We describe the task ourselves with `infer_task`, where the label is ours, and
        for an experience that does not say what Avalanche's heads ask of it.
        """
        is_described = all(hasattr(strategy.experience, key) for key in ("classes_in_this_experience", "task_labels"))
        if strategy.is_training and runner.heads.grows and (host.labels.forced is not None or not is_described):
            task = TaskDescription(host.labels.default, host.labels.classes(strategy.experience), strategy.experience)
            grow(strategy.model, task, strategy.device, host.seed)
            return strategy.model
        return adapt(*args) if strategy.is_training else strategy.model

    def unpack_minibatch(unpack: Callable[[], None]) -> None:
        """Avalanche's own can move only a list of tensors."""
        if isinstance(strategy.mbatch, Mapping) or not all(hasattr(column, "to") for column in strategy.mbatch):
            strategy.mbatch = to_device(list(as_batch(strategy.mbatch, host.labels.default)), strategy.device)
        else:
            unpack()

    def backward(plain: Callable[[], None]) -> None:
        """Avalanche's own scales no loss."""
        if not runner.scaling.is_on:
            return plain()
        runner.scaling.backward(strategy.loss, strategy.retain_graph)
        return runner.scaling.unscale(strategy.optimizer)

    wrappers: dict[str, Callable[..., Any]] = {
        "forward": lambda _: dispatcher.forward(),
        "model_adaptation": model_adaptation,
        "_unpack_minibatch": unpack_minibatch,
        "optimizer_step": lambda step: runner.scaling.step(strategy.optimizer, step),
        "_eval_exp": _inside(dispatcher.evaluating),
        **dict.fromkeys(("_before_training_exp", "_train_exp", "_after_training_exp"), _inside(undoing_on_error)),
    }
    unless_users: dict[str, Callable[..., Any]] = {
        "backward": backward,
        "criterion": dispatcher.criterion,
        "make_optimizer": lambda _, **__: None,  # Avalanche's adds every parameter, also those that the user left out.
    }
    return wrappers | {name: wrapper for name, wrapper in unless_users.items() if not is_users(strategy, name)}


def _inside(context: Context) -> Callable[..., None]:
    def wrapper(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with context():
            method(*args, **kwargs)

    return wrapper
