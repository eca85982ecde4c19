"""Make Avalanche's `save_checkpoint` work.

torch.optim deletes its submodules' names, so dill cannot find an optimizer's class, tries to pickle its code, and
fails on a sentinel there. An optimizer that names its class avoids that.
"""

from functools import partial
from typing import Any

import torch


def pickle_by_name(optimizer: torch.optim.Optimizer) -> None:
    if getattr(torch.optim, type(optimizer).__name__, None) is type(optimizer):
        vars(optimizer)["__reduce_ex__"] = partial(_reduce, optimizer)


def _reduce(optimizer: torch.optim.Optimizer, _protocol: int) -> tuple[Any, ...]:
    return _blank, (type(optimizer).__name__,), optimizer.__getstate__()


def _blank(class_name: str) -> torch.optim.Optimizer:
    return object.__new__(getattr(torch.optim, class_name))
