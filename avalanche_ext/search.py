"""What `--tune` tries. A method's `search` lists its trials, and `--tune N` takes the first N.

Ours all list six, and try both optimizers within the first three.
"""

from collections.abc import Sequence
from typing import Any

Trial = dict[str, Any]  # settings of the job, and arguments of the method

ADAM_SLOW, ADAM, ADAM_FAST, ADAM_FASTER = (
    {"optimizer": "adam", "lr": rate, "momentum": 0} for rate in (3e-4, 1e-3, 3e-3, 1e-2)
)
SGD, SGD_FAST = ({"optimizer": "sgd", "lr": rate, "momentum": 0.9} for rate in (0.01, 0.05))
DEFAULT_SEARCH: Sequence[Trial] = (ADAM_FAST, ADAM, SGD_FAST, ADAM_FASTER, SGD, ADAM_SLOW)


def trials(optimizers: Sequence[Trial], **values: Sequence[Any]) -> list[Trial]:
    """The n-th trial has the n-th optimizer, and each argument's n-th value."""
    return [each | {name: listed[at] for name, listed in values.items()} for at, each in enumerate(optimizers)]
