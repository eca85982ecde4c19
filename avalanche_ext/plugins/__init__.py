"""Each method as a plugin, for Avalanche's own strategies: `Naive(..., plugins=[OSNPlugin(density=0.3)])`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.methods.gpm import GPMArguments, GPMPlugin
from avalanche_ext.methods.osn.osn import OSNPlugin
from avalanche_ext.methods.plus.plus import OSNPlusPlugin, STILPlusPlugin
from avalanche_ext.methods.stil.stil import STILPlugin
from avalanche_ext.methods.wsn import WSNPlugin

if TYPE_CHECKING:
    from avalanche_ext.rivals.cuber import CUBERPlugin
    from avalanche_ext.rivals.dfgp import DFGPPlugin
    from avalanche_ext.rivals.sgp import SGPPlugin
    from avalanche_ext.rivals.supsup import SupSupPlugin
    from avalanche_ext.rivals.trgp import TRGPPlugin

__all__ = ["GPMPlugin", "MethodPlugin", "OSNPlugin", "OSNPlusPlugin", "STILPlugin", "STILPlusPlugin", "WSNPlugin"]
__all__ += ["Arguments", "CUBERPlugin", "DFGPPlugin", "GPMArguments", "SGPPlugin", "SupSupPlugin", "TRGPPlugin"]


def __getattr__(name: str) -> Any:
    # The rivals are written with this module's names, so it cannot import them first.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"avalanche_ext.rivals.{name.removesuffix('Plugin').lower()}"), name)
