"""Pickle a whole strategy, with its model, optimizer and plugins.

Avalanche's `save_checkpoint` would drop the hooks on tensors, by which its PackNet freezes weights, and in the middle
of a task it would write out the whole benchmark. Here `rebuilt` lists the objects that the reader makes anew, such as
the stream. The file holds only their places in that list.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dill
import torch

from avalanche_ext.files import replacing

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def save_pickle(value: object, path: Path, rebuilt: Sequence[object]) -> None:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled, rebuilt)
    pickler.dump(value)
    leaves = [tensor for tensor in pickler.tensors if tensor.is_leaf]
    pickler.dump([(tensor, kind, hooks) for tensor in leaves for kind in _HOOKS if (hooks := getattr(tensor, kind))])
    with replacing(path) as draft:
        torch.save({"pickle": pickled.getvalue(), "tensors": pickler.tensors}, draft, pickle_module=dill)


def load_pickle(path: Path, rebuilt: Sequence[object]) -> Any:
    content = torch.load(path, pickle_module=dill, weights_only=False)
    unpickler = _Unpickler(io.BytesIO(content["pickle"]), [*rebuilt, *content["tensors"]])
    value = unpickler.load()
    for tensor, kind, hooks in unpickler.load():
        setattr(tensor, kind, hooks)
    return value


class _Pickler(dill.Pickler):
    """Names the rebuilt objects by number. Tensors get the next numbers and go to torch, which keeps their views."""

    def __init__(self, file: io.BytesIO, rebuilt: Sequence[object]) -> None:
        super().__init__(file, byref=True)
        self.tensors: list[torch.Tensor] = []
        self._numbers, self._first_tensor = {id(kept): at for at, kept in enumerate(rebuilt)}, len(rebuilt)

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, torch.Tensor) and id(value) not in self._numbers:
            self._numbers[id(value)] = self._first_tensor + len(self.tensors)
            self.tensors.append(value)
        return self._numbers.get(id(value))


class _Unpickler(dill.Unpickler):
    def __init__(self, file: io.BytesIO, numbered: Sequence[object]) -> None:
        super().__init__(file)
        self._numbered = numbered

    def persistent_load(self, number: int) -> object:
        return self._numbered[number]
