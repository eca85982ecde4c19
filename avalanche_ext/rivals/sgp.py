"""SGP: Saha and Roy, "Continual Learning with Scaled Gradient Projection", AAAI 2023 (sahagobinda/SGP).

It is GPM, but a step along an old direction is only scaled down, by that direction's importance λ. We depart from the
paper as gpm.py says, and in these:

- With `centred`, the direction of the inputs' mean is closed whole, and σ_max is that of the others.
- Where all experiences share one head, its old directions are closed whole. The paper has a head per task.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from avalanche_ext import GPM
from avalanche_ext.parts import Amount, Bases, Constraint, CurrentTask, InputGram, OrthogonalSteps, Part
from avalanche_ext.plugins import GPMArguments, GPMPlugin


class ImportantBases(Bases):
    """A task needs each direction by its importance λ = (α + 1) σ / (α σ + σ_max), where σ is its singular value."""

    def __init__(self, settings: "SGPPlugin") -> None:
        super().__init__(settings)
        self.alpha = settings.alpha

    def grow(self, inputs: InputGram, known: Tensor, unprotected: Tensor) -> tuple[Tensor, Tensor | None]:
        added = inputs.basis(unprotected, outside=known)
        sigma = inputs.energy_along(torch.cat([known, added], dim=-1)).sqrt()
        # A direction with more energy than the whole variance is the mean's, and would make all others look small.
        ordinary = sigma.where(sigma.square() <= inputs.variance.to(sigma), 0) if self.centred else sigma
        largest = pad(ordinary, (1, 0)).amax(-1, keepdim=True)
        return added, ((self.alpha + 1) * sigma / (self.alpha * sigma + largest)).nan_to_num().clamp(max=1)


class ScaledSteps(OrthogonalSteps):
    def constraint(self, task: CurrentTask, name: str) -> Constraint:
        """The tasks' importances add up, and at 1 a direction is closed."""
        importance = sum(self.bases.needs(name).values(), torch.zeros_like(self.bases.basis(name)[:, 0]))
        is_closed = importance > 1 - 1e-6
        return Constraint(
            closed=self.bases.basis(name, where=is_closed),
            damped=self.bases.basis(name, where=~is_closed),
            damping=importance[:, (~is_closed).any(0)].clamp(max=1),
        )


@dataclass(kw_only=True, eq=False, repr=False)
class SGPArguments(GPMArguments):
    alpha: Amount = 10.0


@dataclass(kw_only=True, eq=False)
class SGPPlugin(SGPArguments, GPMPlugin):
    """SGP as a plugin for Avalanche's own strategies. `SGP` describes the arguments."""

    paper, search = "gpm-paper", GPMPlugin.search | {"alpha": "1.0..100.0"}

    def projection(self) -> list[Part]:
        return [bases := ImportantBases(self), ScaledSteps(bases)]


@dataclass(kw_only=True, eq=False, repr=False)
class SGP(SGPArguments, GPM):
    """Scaled Gradient Projection (Saha and Roy, 2023): GPM, with old directions closed only as far as they matter.

    :param alpha: How quickly a direction's importance rises with its singular value (α). More forgets less.
    """

    plugin_type = SGPPlugin
