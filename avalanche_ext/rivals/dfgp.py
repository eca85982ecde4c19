"""DFGP: Yang et al., "Data Augmented Flatness-aware Gradient Projection for Continual Learning", ICCV 2023
(EnnengYang/DFGP).

It is GPM, with each gradient taken at the worst weights within ρ, on the real batch and on a mixed one. We depart from
the paper as gpm.py says, and in this:

- A batch is mixed in one proportion γ, which stays as it was drawn. The released code draws a γ for each sample, and
  moves them all by a length of 0.05 towards a higher loss.
"""

from dataclasses import dataclass

from avalanche_ext import GPM
from avalanche_ext.parts import Amount, FlatMinima, Part, Positive
from avalanche_ext.plugins import GPMArguments, GPMPlugin


@dataclass(kw_only=True, eq=False, repr=False)
class DFGPArguments(GPMArguments):
    rho: Amount = 0.05
    mixup_weight: Amount = 0.1
    mixup_alpha: Positive = 20.0


@dataclass(kw_only=True, eq=False)
class DFGPPlugin(DFGPArguments, GPMPlugin):
    """DFGP as a plugin for Avalanche's own strategies. `DFGP` describes the arguments."""

    paper, search = "gpm-paper", GPMPlugin.search | {"rho": "0.01..0.5"}
    departures = {"rho": [0], "mixup_weight": [0]}

    def projection(self) -> list[Part]:
        flat = FlatMinima(rho=self.rho, mixup_weight=self.mixup_weight, mixup_alpha=self.mixup_alpha)
        return [*super().projection(), *[flat] * bool(self.rho or self.mixup_weight)]


@dataclass(kw_only=True, eq=False, repr=False)
class DFGP(DFGPArguments, GPM):
    """Data-augmented Flatness-aware Gradient Projection (Yang et al., 2023): GPM, seeking flat minima.

    :param rho: How far the weights are moved uphill before each gradient is taken (ρ).
    :param mixup_weight: The weight of the loss on mixed samples.
    :param mixup_alpha: Samples are mixed in a proportion from Beta(α, α).
    """

    plugin_type = DFGPPlugin
