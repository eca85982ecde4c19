"""Eq. 10 to 12: the null space of all earlier tasks' inputs to a layer."""

from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role


def null_space_of(inputs: InputGram, energy: float, transposed: bool = False) -> NullSpace:
    """Eq. 10: P = U₂ U₂ᵀ = I - U₁ U₁ᵀ. U₂ has the weakest directions, which hold at most 1 - `energy` of X̄."""
    spectrum = inputs.spectrum()  # the SVD of Eq. 11
    in_u1 = spectrum.energy_from_here_on > (1 - energy) * spectrum.energy  # Eq. 12
    return NullSpace(spectrum.basis(in_u1), transposed)


class OldInputs(Part):
    """`state["inputs"][weight]` stands for X̄: a few rows that have the Gram matrix of all finished tasks' inputs."""

    def __init__(self, energy: float, samples: int) -> None:
        self.energy, self.samples = energy, samples
        self.state = {"inputs": {}}

    def __contains__(self, name: str) -> bool:
        return name in self.state["inputs"]

    def gram(self, name: str) -> InputGram:
        return InputGram().add(self.state["inputs"][name])

    def after_storing(self, task: CurrentTask) -> None:
        grams = task.trial().grams(task.names(Role.LAYER), self.samples)
        for name in list(grams):
            gram = grams.pop(name)  # A wide layer's rows are as large as the factor that replaces them.
            if name in self:
                gram.add(self.state["inputs"][name])
            self.state["inputs"][name] = gram.factor()
