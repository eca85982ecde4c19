"""OSN's null space (Eq. 10-12): the directions that no earlier task's inputs take."""

from avalanche_ext.core.subspace import InputGram, NullSpace, new_basis
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask


class OldInputs(Part):
    """`state["inputs"][weight]` has the Gram matrix of all finished tasks' inputs to that weight, summed."""

    def __init__(self, energy: float, samples: int) -> None:
        self.energy, self.samples = energy, samples
        self.state = {"inputs": {}}

    def __contains__(self, name: str) -> bool:
        return name in self.state["inputs"]

    def null_space(self, task: CurrentTask, name: str) -> NullSpace:
        gram = InputGram()
        gram.add(self.state["inputs"][name])
        return NullSpace(new_basis(gram, self.energy), is_transposed(task.tensors.modules[owner(name)]))

    def after_storing(self, task: CurrentTask) -> None:
        grams = task.trial().grams(task.names(Role.LAYER), self.samples)
        for name in list(grams):
            gram = grams.pop(name)  # A wide layer's rows are as large as the factor that replaces them.
            if name in self:
                gram.add(self.state["inputs"][name])
            self.state["inputs"][name] = gram.factor()
