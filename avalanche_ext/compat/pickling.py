"""Make Avalanche's `save_checkpoint` work, now and after files of this package have moved.

Checkpoints name the two `_blank…` functions of this file, so those must keep their names and their place.
"""

from importlib import import_module
from typing import Any


def public_class(name: str) -> type | None:
    """The strategy, plugin or part that users know by this name."""
    for package in ("avalanche_ext", "avalanche_ext.plugins", "avalanche_ext.parts"):
        if name in (module := import_module(package)).__all__:
            return getattr(module, name)
    return import_module("avalanche_ext").ONE.plugin_type if name == "ONEPlugin" else None


class PickledByPublicName:
    """A pickle names a public class as users do, and not by the file that defines it."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if public_class(type(self).__name__) is type(self):
            return _blank_public, (type(self).__name__,), self.__getstate__()
        return super().__reduce_ex__(protocol)


def _blank_public(class_name: str) -> object:
    return object.__new__(public_class(class_name))  # type: ignore[arg-type]


def let_dill_find_optimizers() -> None:
    """torch.optim deletes its submodules' names. So dill cannot find an optimizer's class, tries to pickle its code,
    and fails on a sentinel there. This gives the names back.
    """
    names = vars(import_module("torch.optim"))
    for module in [kind.__module__ for kind in names.values() if isinstance(kind, type)]:
        names.setdefault(module.rpartition(".")[2], import_module(module))


def _blank(class_name: str) -> object:
    """An optimizer, in checkpoints of version 0.3 and earlier."""
    return object.__new__(getattr(import_module("torch.optim"), class_name))
