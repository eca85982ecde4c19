"""Wrap methods of one strategy object. Avalanche gives plugins no say in a forward pass, and no word of an error."""

from collections.abc import Callable, Mapping
from typing import Any


class _Override:
    def __init__(self, around: Callable[..., Any], inner: Callable[..., Any], is_users: bool) -> None:
        self.around, self.inner, self.is_users = around, inner, is_users

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.inner, *args, **kwargs)


def override(strategy: object, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Each wrapper gets the method that it replaces, then that method's arguments. Doing it again replaces them."""
    for name, around in wrappers.items():
        present = vars(strategy).pop(name, None)
        users = (present.inner if present.is_users else None) if isinstance(present, _Override) else present
        vars(strategy)[name] = _Override(around, users or getattr(strategy, name), users is not None)


def original(strategy: object, name: str) -> Callable[..., Any]:
    method = getattr(strategy, name)
    return method.inner if isinstance(method, _Override) else method
