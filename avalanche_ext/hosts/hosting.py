"""What a method needs of its strategy, and Avalanche gives no plugin: the forward pass, the last word on a task, and
news of an error. Our strategies inherit it. One of Avalanche's gets it when it first calls our plugin.
"""

import copyreg
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_ext.engine.attempt import Stage
from avalanche_ext.errors import InputError
from avalanche_ext.hosts.steps import Steps
from avalanche_ext.inspection.nests import Nest


class Hosting(Steps):
    @property
    def _plugin(self) -> Any:
        for plugin in self.plugins:
            if hasattr(plugin, "_attach"):
                return plugin
        raise InputError("The method's plugin has been taken out of `plugins`. Put it back, or build a new strategy.")

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        self._plugin._prepare_for_task(self)
        with self._plugin._ending_on_error():
            return super().train(experiences, eval_streams, **kwargs)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        self._plugin._attach(self)
        self._plugin._committed()
        return super().eval(exp_list, **kwargs)

    def check_model_and_optimizer(self, reset_optimizer_state: bool = False, **kwargs: Any) -> None:
        self.model_adaptation()
        self.make_optimizer(reset_optimizer_state=reset_optimizer_state, **kwargs)

    def make_optimizer(self, *args: Any, **kwargs: Any) -> None:
        """The engine gives the optimizer its parameters. Avalanche would add those that the user left out."""

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        """Evaluation grows no head, since it runs on copies of the model."""
        return super().model_adaptation(model) if self.is_training else self.model

    def forward(self) -> Nest:
        """A subclass's own `forward` is called for one task at a time, so its `super()` needs no dispatching."""
        dispatcher = self._plugin._dispatcher
        return dispatcher.forward() if dispatcher.host.calls_model_directly else super().forward()

    def criterion(self) -> Any:
        return self._plugin._dispatcher.criterion(super().criterion)

    def _eval_exp(self, **kwargs: Any) -> None:
        with self._plugin._dispatcher.evaluating():
            super()._eval_exp(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        """The method's hook comes last, so that the weights that other plugins write in theirs are stored too. Each
        plugin has its turn even if an earlier one fails, so that none is left a task behind.
        """
        method = self._plugin
        method._end_training()
        attempt, others = method._engine.attempt, [plugin for plugin in self.plugins if plugin is not method]

        def take_turn(plugin: Any) -> None:
            if attempt.stage != Stage.UNDONE and hasattr(plugin, "after_training_exp"):
                plugin.after_training_exp(self, **kwargs)

        with ExitStack() as turns:
            for plugin in reversed([*others, method]):
                turns.callback(take_turn, plugin)
        if attempt.stage == Stage.UNDONE:
            raise RuntimeError("Storing the task failed when a plugin read it, and that plugin hid the error.")

    def __getstate__(self) -> dict[str, Any]:
        """The plugin pickles all that has been learnt, and gives the strategy these two again when it attaches."""
        self._plugin._committed()  # This may change the model, which is pickled before the plugin.
        return {key: value for key, value in super().__getstate__().items() if key not in ("_runner", "_task_labels")}


class _HostingTemplate(Hosting, SupervisedTemplate):
    """As the last base, it comes just before SupervisedTemplate, and so after all that a subclass overrides."""


@cache
def _hosting_subclass(kind: type) -> type:
    def ending_on_error(name: str) -> Callable[..., None]:
        def step(self: Any, *args: Any, **kwargs: Any) -> None:
            with self._plugin._ending_on_error():
                getattr(super(subclass, self), name)(*args, **kwargs)

        return step

    def as_built(self: Any, protocol: Any) -> Any:
        """A pickle names the class that the user built. The plugin converts the strategy again."""
        return vars(copyreg)["_reconstructor"], (kind, object, None), self.__getstate__()

    # The first `train` is under way when its strategy is converted, so its errors are caught step by step.
    steps = ("_before_training_exp", "_train_exp", "_after_training_exp", "_after_training")
    members = {name: ending_on_error(name) for name in steps} | {"__reduce_ex__": as_built}
    first = type(kind.__name__, (kind,), {}) if kind is SupervisedTemplate else kind  # It may not precede a subclass.
    subclass: Any = type(kind.__name__, (first, _HostingTemplate), {"__module__": kind.__module__, **members})
    return subclass


def make_host(strategy: Any) -> None:
    """Gives the object a subclass of its class, as torch's parametrizations do to a layer."""
    if isinstance(strategy, SupervisedTemplate) and not isinstance(strategy, Hosting):
        strategy.__class__ = _hosting_subclass(strategy.__class__)
