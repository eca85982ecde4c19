"""Each method as a plugin, for Avalanche's own strategies: `Naive(..., plugins=[OSNPlugin(density=0.3)])`."""

from avalanche_ext.plugins.masking import OSNPlugin, OSNPlusPlugin, WSNPlugin
from avalanche_ext.plugins.method import MethodPlugin
from avalanche_ext.plugins.projecting import GPMPlugin, STILPlugin
from avalanche_ext.plugins.separate import STILPlusPlugin

__all__ = ["GPMPlugin", "MethodPlugin", "OSNPlugin", "OSNPlusPlugin", "STILPlugin", "STILPlusPlugin", "WSNPlugin"]
