"""Where a strategy stands in its schedule: its clock, its rates and its schedulers."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor


def schedule_of(strategy: Any) -> dict[str, Any]:
    return {
        "clock": _plain(vars(strategy.clock)),
        "optimizer": type(strategy.optimizer).__name__,
        "groups": [_plain({k: v for k, v in g.items() if k != "params"}) for g in strategy.optimizer.param_groups],
        "schedulers": [_plain(scheduler.state_dict()) for scheduler in _schedulers(strategy)],
    }


def restore_schedule(strategy: Any, schedule: dict[str, Any]) -> None:
    vars(strategy.clock).update(_overlaid(vars(strategy.clock), schedule["clock"]))
    if schedule["optimizer"] not in (None, kind := type(strategy.optimizer).__name__):
        message = f"The file was trained with {schedule['optimizer']}, so this {kind} keeps its own rates and schedule."
        warnings.warn(message, stacklevel=2)
        return
    for group, saved in zip(strategy.optimizer.param_groups, schedule["groups"], strict=False):
        group.update(_overlaid(group, saved))
    for scheduler, saved in zip(_schedulers(strategy), schedule["schedulers"], strict=False):
        scheduler.load_state_dict(_overlaid(scheduler.state_dict(), saved))


def _schedulers(strategy: Any) -> list[Any]:
    held = (getattr(plugin, "scheduler", None) for plugin in strategy.plugins)
    return [scheduler for scheduler in held if hasattr(scheduler, "state_dict")]


def _plain(value: Any) -> Any:
    """The numbers in `value`, in place. All else becomes None: it is a setting, which the strategy is built with."""
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1):
        value = value.item()
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items() if isinstance(key, str)}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in (int, float) else None


def _overlaid(current: Any, saved: Any) -> Any:
    if isinstance(saved, dict) and isinstance(current, dict):
        return {key: _overlaid(value, saved.get(key)) for key, value in current.items()}
    if isinstance(saved, list) and isinstance(current, list | tuple) and len(saved) == len(current):
        return type(current)(map(_overlaid, current, saved))
    if type(saved) not in (int, float):
        return current
    return current.new_tensor(saved) if isinstance(current, Tensor) else saved
