"""Skip callbacks that do nothing. Avalanche's evaluator copies the experience at each of a step's eight events."""

from collections.abc import Callable, Iterable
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
    return {event: [getattr(p, event) for p in plugins if _listens(p, event)] for event in STEP_EVENTS}


def _listens(listener: Any, event: str) -> bool:
    # Values that plugins publish reach the loggers at the evaluator's next event, so the last one always runs.
    if type(listener) is EvaluationPlugin and event != STEP_EVENTS[-1]:
        return any(_listens(part, event) for part in (*listener.metrics, *listener.loggers))
    callback = getattr(listener, event, None)
    idle = (getattr(SupervisedPlugin, event), getattr(PluginMetric, event, None))
    return callback is not None and getattr(callback, "__func__", callback) not in idle
