"""What this package raises. Every message names the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An argument, a setting or a data file that cannot be used."""


class UnsafeModelError(InputError):
    """A model whose finished tasks could not be protected."""


class StateFileError(InputError):
    """A saved strategy that cannot be loaded."""


class DivergedError(FloatingPointError):
    """The loss or the weights stopped being finite."""


class NoRoomWarning(UserWarning):
    """Earlier tasks have used up a layer."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower().replace("plus", "+"), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return InputError(f"Unknown {kind} {name!r}. {hint}Choose from: {', '.join(choices)}.")


def require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {rule}, not {value!r}.")
