"""STIL and OSN as Avalanche strategies, and two extensions of them that forget nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_ext.inspection.layers import register_layer
    from avalanche_ext.serving.module import load
    from avalanche_ext.strategies.base import ContinualStrategy
    from avalanche_ext.strategies.methods import GPM, ONE, OSN, STIL, WSN, OSNPlus, STILPlus

__all__ = ["GPM", "ONE", "OSN", "STIL", "WSN", "ContinualStrategy", "OSNPlus", "STILPlus", "load", "register_layer"]

_HOMES = dict.fromkeys(__all__, "strategies.methods") | {
    "ContinualStrategy": "strategies.base",
    "load": "serving.module",
    "register_layer": "inspection.layers",
}


def __getattr__(name: str) -> Any:
    # Importing Avalanche takes seconds, which `--help` must not pay.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
