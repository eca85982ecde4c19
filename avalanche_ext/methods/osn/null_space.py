"""Eq. 10 to 12: the null space of all earlier tasks' inputs to a layer."""

import torch
from torch import Tensor

from avalanche_ext.core.devices import precise
from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role

# Inputs that hardly vary are scaled as if this share of their energy did, or they would drown all other tasks'.
MIN_VARIANCE = 1e-6


def null_space_of(inputs: InputGram, energy: float, whole: Tensor, transposed: bool = False) -> NullSpace:
    """Eq. 10: P = U₂ U₂ᵀ = I - U₁ U₁ᵀ, from the SVD of X̄ (Eq. 11).

    U₂ has the weakest directions, which hold at most 1 - `energy` of the `whole` (Eq. 12). The paper's whole is ‖X̄‖².
    """
    return NullSpace(inputs.basis(unprotected=(1 - energy) * whole), transposed)


class OldInputs(Part):
    """`state["inputs"][weight]` stands for X̄: a few rows that have the Gram matrix of all finished tasks' inputs.

    `state["variances"][weight]` lists each task's variance in X̄. If `centred`, their sum is the whole of Eq. 12, and a
    task's inputs are scaled to the earlier ones' variance, so that faint inputs are protected as well as strong ones.
    """

    def __init__(self, energy: float, samples: int, centred: bool) -> None:
        self.energy, self.samples, self.centred = energy, samples, centred
        self.state = {"inputs": {}, "variances": {}}

    def __contains__(self, name: str) -> bool:
        return name in self.state["inputs"]

    def null_space(self, name: str, transposed: bool) -> NullSpace:
        inputs = InputGram().add(self.state["inputs"][name])
        whole = precise(torch.stack(self.state["variances"][name]).sum(0)) if self.centred else inputs.energy
        return null_space_of(inputs, self.energy, whole, transposed)

    def after_storing(self, task: CurrentTask) -> None:
        for name, inputs in task.layer_inputs(task.names(Role.LAYER), self.samples):
            variances = self.state["variances"].setdefault(name, [])
            if self.centred and variances:
                usual = precise(torch.stack(variances).mean(0))
                own = inputs.variance.maximum(MIN_VARIANCE * inputs.energy)
                inputs.scale((usual / own).where((usual > 0) & (own > 0), 1))
            variances.append(inputs.variance.float().to(inputs.device))
            if name in self:
                inputs.add(self.state["inputs"][name])
            self.state["inputs"][name] = inputs.factor()
