"""STIL and OSN as Avalanche strategies, and two extensions of them that forget nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_ext.core.layers import register_layer
    from avalanche_ext.strategies.gpm import GPM
    from avalanche_ext.strategies.one import ONE
    from avalanche_ext.strategies.osn import OSN
    from avalanche_ext.strategies.osn_plus import OSNPlus
    from avalanche_ext.strategies.stil import STIL
    from avalanche_ext.strategies.stil_plus import STILPlus
    from avalanche_ext.strategies.wsn import WSN

__all__ = ["GPM", "ONE", "OSN", "STIL", "WSN", "OSNPlus", "STILPlus", "register_layer"]

_HOMES = {
    "GPM": "strategies.gpm",
    "ONE": "strategies.one",
    "OSN": "strategies.osn",
    "OSNPlus": "strategies.osn_plus",
    "STIL": "strategies.stil",
    "STILPlus": "strategies.stil_plus",
    "WSN": "strategies.wsn",
    "register_layer": "core.layers",
}


def __getattr__(name: str) -> Any:
    # Importing Avalanche takes seconds, which `--help` must not pay.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
