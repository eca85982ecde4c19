"""Skip callbacks that do nothing. Avalanche's evaluator copies the experience at each of a step's eight events."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.evaluation import PluginMetric
from avalanche.training.plugins import EvaluationPlugin

STEP_EVENTS = (
    "before_training_iteration",
    "before_forward",
    "after_forward",
    "before_backward",
    "after_backward",
    "before_update",
    "after_update",
    "after_training_iteration",
)


def listeners(plugins: Iterable[Any]) -> dict[str, list[Callable[..., None]]]:
    found: dict[str, list[Callable[..., None]]] = {event: [] for event in STEP_EVENTS}
    for plugin, event in product(plugins, STEP_EVENTS):
        if _listens(plugin, event):
            found[event].append(getattr(plugin, event))
        elif type(plugin) is EvaluationPlugin and event == STEP_EVENTS[-1]:
            found[event].append(partial(_pass_on_published_values, plugin))
    return found


def _pass_on_published_values(evaluator: Any, strategy: Any, **kwargs: Any) -> None:
    """Values that plugins publish reach the loggers only at one of the evaluator's events."""
    if evaluator._metric_values:
        evaluator.after_training_iteration(strategy, **kwargs)


def _listens(listener: Any, event: str) -> bool:
    if type(listener) is EvaluationPlugin:
        return any(_listens(part, event) for part in (*listener.metrics, *listener.loggers))
    callback = getattr(listener, event, None)
    idle = (getattr(SupervisedPlugin, event), getattr(PluginMetric, event, None))
    return callback is not None and getattr(callback, "__func__", callback) not in idle
