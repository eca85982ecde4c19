"""GPM: Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning", ICLR 2021.

It is STIL's bases and projection, without the detector and the transfer. We depart from the paper as follows:

- The energy is counted about the inputs' mean, which could otherwise fill it. `centred=False` is the paper's rule.
- The paper uses SGD. Under any other optimizer we project the step that it took, and not the gradient.
- The paper's code normalises each test batch by itself. We keep running statistics, fit them to a task's final
  weights, and move them with later changes of the weights (stil/batch_norm.py).
"""

from dataclasses import dataclass

from avalanche_ext.arguments import Amount, Count, Flag, SharePerLayer
from avalanche_ext.engine.imitation import Imitation
from avalanche_ext.engine.part import Part
from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.hosts.strategy import ContinualStrategy
from avalanche_ext.methods.statistics import FitStatistics
from avalanche_ext.methods.stil.bases import CENTRED_ENERGY, Bases, EnergyStep
from avalanche_ext.methods.stil.batch_norm import FrozenNorms, RefreshStatistics
from avalanche_ext.methods.stil.projection import OrthogonalSteps


@dataclass(kw_only=True, eq=False, repr=False)
class GPMArguments(Arguments):
    """`GPM` describes them."""

    energy: SharePerLayer = 0.95
    energy_step: EnergyStep = 0
    centred: Flag = True
    basis_samples: Count = 1000
    imitation: Amount = 1.0


@dataclass(kw_only=True, eq=False)
class GPMPlugin(GPMArguments, MethodPlugin):
    """GPM as a plugin for Avalanche's own strategies. `GPM` describes the arguments."""

    paper, needs_task_labels, can_be_one_network = "stil-paper", False, True
    search, additions = {"energy": "0.7..0.99"}, CENTRED_ENERGY

    def parts(self) -> list[Part]:
        statistics = FitStatistics(rounded=True), RefreshStatistics()
        return [Imitation(self.imitation), FrozenNorms(), *self.projection(), *statistics]

    def projection(self) -> list[Part]:
        """The parts that grow the bases and constrain the steps. A projection method of your own overrides this."""
        return [bases := Bases(self), OrthogonalSteps(bases)]


@dataclass(kw_only=True, eq=False, repr=False)
class GPM(GPMArguments, ContinualStrategy):
    """Gradient Projection Memory (Saha, Garg and Roy, 2021): steps stay out of earlier tasks' input subspaces.

    :param energy: The share of a layer's input energy that is protected. A list gives one per layer.
    :param energy_step: Added to `energy` after each task, up to 1.
    :param centred: Our rule: `energy` is a share of the inputs' variance, so that their mean cannot fill it. `False`
        counts the energy about zero, as the paper does, and needs normalised inputs.
    :param basis_samples: How many of a task's samples its input directions are measured on.
    :param imitation: After `protect`, the weight of the loss that holds the old outputs. More keeps the old better, and
        learns the new less well.
    """

    plugin_type = GPMPlugin
