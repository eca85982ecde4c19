"""WSN: Kang et al., "Forget-free Continual Learning with Winning Subnetworks", ICML 2022. It is OSN's masks alone."""

from dataclasses import dataclass

from avalanche_ext.arguments import Amount, Share
from avalanche_ext.engine.part import Part
from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.hosts.strategy import ContinualStrategy
from avalanche_ext.methods.osn.masks import MASK_SEARCH, SharedSubnetworks, capacity
from avalanche_ext.methods.statistics import FitStatistics


@dataclass(kw_only=True, eq=False, repr=False)
class WSNArguments(Arguments):
    density: Share = 0.5
    score_lr: Amount = 0.01


@dataclass(kw_only=True, eq=False)
class WSNPlugin(WSNArguments, MethodPlugin):
    """WSN as a plugin for Avalanche's own strategies. `WSN` describes the arguments."""

    search = MASK_SEARCH

    def parts(self) -> list[Part]:
        return [SharedSubnetworks(self.density, self.score_lr), FitStatistics()]

    def capacity(self) -> float:
        return capacity(self._committed().store.masks, lambda _: 0)


@dataclass(kw_only=True, eq=False, repr=False)
class WSN(WSNArguments, ContinualStrategy):
    """Winning Subnetworks (Kang et al., 2022): a learnt mask per task, and weights that freeze once they are used.

    :param density: The share of each layer's weights that a task uses (c of Eq. 1).
    :param score_lr: The learning rate of the scores that choose a task's weights.
    """

    plugin_type = WSNPlugin

    def capacity(self) -> float:
        """OSN's CAP: the frozen weights and the coded masks, as a share of all float32 weights."""
        return self.method.capacity()
