"""WSN: Kang et al., "Forget-free Continual Learning with Winning Subnetworks", ICML 2022. It is OSN's masks alone."""

from dataclasses import dataclass
from typing import Unpack

from avalanche_ext.arguments import Amount, Share
from avalanche_ext.engine.part import Part
from avalanche_ext.hosts.plugin import MethodPlugin
from avalanche_ext.hosts.strategy import CommonArguments, ContinualStrategy
from avalanche_ext.methods.osn.masks import SharedSubnetworks, capacity
from avalanche_ext.methods.statistics import FitStatistics


@dataclass(kw_only=True, eq=False)
class WSNPlugin(MethodPlugin):
    """WSN as a plugin for Avalanche's own strategies. `WSN` describes the arguments."""

    density: Share = 0.5
    score_lr: Amount = 0.01

    def parts(self) -> list[Part]:
        return [SharedSubnetworks(self.density, self.score_lr), FitStatistics()]

    def capacity(self) -> float:
        return capacity(self._finished.store.masks, lambda _: 0)


class WSN(ContinualStrategy):
    """Winning Subnetworks (Kang et al., 2022): a learnt mask per task, and weights that freeze once they are used.

    :param density: The share of each layer's weights that a task uses (c of Eq. 1).
    :param score_lr: The learning rate of the scores that choose a task's weights.
    """

    plugin_type = WSNPlugin
    method: WSNPlugin

    def __init__(self, *, density: float = 0.5, score_lr: float = 0.01, **common: Unpack[CommonArguments]) -> None:
        super().__init__(method_arguments=locals(), **common)

    def capacity(self) -> float:
        """OSN's CAP: the frozen weights and the coded masks, as a share of all float32 weights."""
        return self.method.capacity()
