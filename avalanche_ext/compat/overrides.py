"""Tell a user's methods from Avalanche's and ours, and wrap a user's `forward`, which no base class can do.

Checkpoints name `_Override`, so it must keep its name and its place.
"""

from collections.abc import Callable, Mapping
from typing import Any


class _Override:
    def __init__(self, around: Callable[..., Any], inner: Callable[..., Any], is_users: bool) -> None:
        self.around, self.inner, self.is_users = around, inner, is_users

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.inner, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle keeps only what the user had set. The plugin wraps the method again before it is next called."""
        return {"inner": self.inner if self.is_users else None, "is_users": self.is_users}


def override(strategy: object, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Replaces all earlier wrappers. Each wrapper gets the method that it stands for, then that method's arguments."""
    attributes = vars(strategy)
    for name in [name for name, value in attributes.items() if isinstance(value, _Override)]:
        if (earlier := attributes.pop(name)).is_users:
            attributes[name] = earlier.inner
    for name, around in wrappers.items():
        attributes[name] = _Override(around, getattr(strategy, name), name in attributes)


def original(strategy: object, name: str) -> Callable[..., Any]:
    """The method without our wrapper."""
    method = getattr(strategy, name)
    if not isinstance(method, _Override):
        return method
    return method.inner if method.is_users else getattr(type(strategy), name).__get__(strategy)


def is_users(strategy: object, name: str) -> bool:
    """Whether the user wrote this method, and neither Avalanche nor this package."""
    module = getattr(original(strategy, name), "__module__", None) or ""
    return module.partition(".")[0] not in ("avalanche", "avalanche_ext")
