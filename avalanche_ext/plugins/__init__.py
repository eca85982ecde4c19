"""Each method as a plugin, for Avalanche's own strategies: `Naive(..., plugins=[OSNPlugin(density=0.3)])`."""

from avalanche_ext.hosts.plugin import MethodPlugin
from avalanche_ext.methods.gpm import GPMPlugin
from avalanche_ext.methods.osn.osn import OSNPlugin
from avalanche_ext.methods.plus.plus import OSNPlusPlugin, STILPlusPlugin
from avalanche_ext.methods.stil.stil import STILPlugin
from avalanche_ext.methods.wsn import WSNPlugin

__all__ = ["GPMPlugin", "MethodPlugin", "OSNPlugin", "OSNPlusPlugin", "STILPlugin", "STILPlusPlugin", "WSNPlugin"]
