"""STIL and OSN as Avalanche strategies, and two extensions of them that forget nothing."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from avalanche_ext.compat.old_checkpoints import RemovedModules

if TYPE_CHECKING:
    from avalanche_ext.hosts.strategy import ContinualStrategy
    from avalanche_ext.inspection.layers import register_layer
    from avalanche_ext.methods.gpm import GPM
    from avalanche_ext.methods.one import ONE
    from avalanche_ext.methods.osn.osn import OSN
    from avalanche_ext.methods.plus.plus import OSNPlus, STILPlus
    from avalanche_ext.methods.stil.stil import STIL
    from avalanche_ext.methods.wsn import WSN
    from avalanche_ext.rivals.cuber import CUBER
    from avalanche_ext.rivals.dfgp import DFGP
    from avalanche_ext.rivals.sgp import SGP
    from avalanche_ext.rivals.supsup import SupSup
    from avalanche_ext.rivals.trgp import TRGP
    from avalanche_ext.serving.module import load

__all__ = ["GPM", "ONE", "OSN", "STIL", "WSN", "ContinualStrategy", "OSNPlus", "STILPlus", "load", "register_layer"]
__all__ += ["CUBER", "DFGP", "SGP", "TRGP", "SupSup"]

_HOMES = {
    "STIL": "methods.stil.stil",
    "OSN": "methods.osn.osn",
    "STILPlus": "methods.plus.plus",
    "OSNPlus": "methods.plus.plus",
    "GPM": "methods.gpm",
    "WSN": "methods.wsn",
    "ONE": "methods.one",
    **{name: f"rivals.{name.lower()}" for name in ("TRGP", "CUBER", "SGP", "DFGP", "SupSup")},
    "ContinualStrategy": "hosts.strategy",
    "load": "serving.module",
    "register_layer": "inspection.layers",
}

sys.meta_path.append(RemovedModules())


def __getattr__(name: str) -> Any:
    # Importing Avalanche takes seconds, which `--help` must not pay.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
