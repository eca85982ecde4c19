"""The methods that learn a mask per task."""

from dataclasses import dataclass

from avalanche_ext.arguments import OSNArguments, OSNPlusArguments, Sharpness, WSNArguments, names
from avalanche_ext.errors import InputError
from avalanche_ext.parts.flat_minima import FlatMinima
from avalanche_ext.parts.kept_directions import KeptDirections
from avalanche_ext.parts.old_inputs import OldInputs
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.rounded_changes import RoundedChanges
from avalanche_ext.parts.starts import BestStart, FreshStart
from avalanche_ext.parts.subnetworks import OwnSubnetworks, SharedSubnetworks, Subnetworks
from avalanche_ext.plugins.method import MethodPlugin


@dataclass(kw_only=True, eq=False)
class WSNPlugin(MethodPlugin, WSNArguments):
    """Winning Subnetworks (Kang et al., 2022): a learnt mask per task, and weights that freeze once used."""

    def parts(self) -> list[Part]:
        return [SharedSubnetworks(self.density, self.score_lr)]

    def capacity(self) -> float:
        """OSN's CAP, (1 - S) + (1 - α)N / 32: the frozen weights and the coded masks, over all float32 weights.

        As in its Table 3, shared weights count as free. So CAP is no measure of storage: see `inference_bytes`.
        """
        if not self._finished.store.masks.groups:
            raise InputError("No task has a mask yet. Call capacity() after train().")
        return self._parts.find(SharedSubnetworks).capacity(self._finished.store)


@dataclass(kw_only=True, eq=False)
class OSNPlugin(WSNPlugin, OSNArguments):
    """Task-aware Orthogonal Sparse Network (Hu et al., 2024): WSN, with shared weights that learn in a null space."""

    def parts(self) -> list[Part]:
        inputs = OldInputs(self.energy, self.basis_samples) if self.energy and self.shared_fraction else None
        keeps_directions = self.kept_directions > 0 and self.shared_fraction > 0
        subnetworks = SharedSubnetworks(self.density, self.score_lr, self.shared_fraction, inputs, keeps_directions)
        # Algorithm 1 trains the first task without Eq. 8 and 9 (line 5).
        parts = [*([inputs] if inputs else []), subnetworks, *_flat_minima(self, subnetworks, on_first_task=False)]
        if keeps_directions:
            parts.append(KeptDirections(self.kept_directions, self.basis_samples, inputs))
        return parts


@dataclass(kw_only=True, eq=False)
class OSNPlusPlugin(MethodPlugin, OSNPlusArguments):
    """Our extension of OSN, not the paper's method: a task keeps its own rounded values of the weights it shares,
    so it needs no null space. Later training changes no logit of a finished task.
    """

    def parts(self) -> list[Part]:
        subnetworks = OwnSubnetworks(self.density, self.score_lr, self.shared_fraction)
        start = BestStart() if self.forward_transfer else FreshStart()
        return [start, subnetworks, *_flat_minima(self, subnetworks), RoundedChanges(self.task_bytes, subnetworks)]


def _flat_minima(given: Sharpness, subnetworks: Subnetworks, on_first_task: bool = True) -> list[Part]:
    if not given.rho and not given.mixup_weight:
        return []
    settings = {name: getattr(given, name) for name in names(Sharpness)}
    return [FlatMinima(subnetworks=subnetworks, on_first_task=on_first_task, **settings)]
