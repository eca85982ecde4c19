"""What this package raises. Every message names the cause and the fix."""

from collections.abc import Callable, Iterable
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


def is_machine_failure(error: BaseException) -> bool:
    """Whether memory ran out or a device failed. That says nothing about a model or a file, so nobody may catch it."""
    signs = ("out of memory", "can't allocate memory", "CUDA error", "CUBLAS_STATUS", "CUDNN_STATUS")
    is_torchs = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_torchs or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def refusal_of(run: Callable[[], object]) -> Exception | None:
    """Tries the user's code on something that it may not take, and returns the error with which it refuses."""
    try:
        run()
    except Exception as error:
        if is_machine_failure(error):
            raise
        return error
    return None


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower().replace("plus", "+"), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return InputError(f"Unknown {kind} {name!r}. {hint}Choose from: {', '.join(choices)}.")


def require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {rule}, not {value!r}.")
