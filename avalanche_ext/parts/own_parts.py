"""What a STIL task learns inside earlier tasks' subspaces stays with that task, so no earlier task reads it."""

from avalanche_ext.core import rounding
from avalanche_ext.core.subspace import component
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.orthogonal import OrthogonalSteps
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.store.encodings import Exact, Rounded, Sum, rounded

BITS_PER_WEIGHT = 4


class OwnParts(Part):
    """Splits each weight's change. The part outside the bases joins the shared weight, and the rest is rounded."""

    def __init__(self, steps: OrthogonalSteps) -> None:
        self.steps = steps

    def encode(self, task: CurrentTask) -> None:
        owns = {name: kept.own for name in task.names(Role.LAYER) if isinstance(kept := task.inherited(name), Sum)}
        parents: dict[str, Rounded | Exact | None] = dict(owns)
        inside = {}
        for name, basis in self.steps.opened.items():
            oriented, start = self.steps.projected[name].null_space.oriented, self.steps.projected[name].start
            inside[name] = oriented(component(oriented(task.tensors[name] - start), basis)).contiguous()
            if isinstance(own := owns.get(name), Rounded) and task.returning and own.made_by == task.label:
                parents[name] = own.parent  # The new part takes the old one's place, and its bytes.
                inside[name] += task.store.value(own) - (task.store.value(own.parent) if own.parent else 0)
        budget = sum(32 + part.numel() * BITS_PER_WEIGHT // 8 for part in inside.values())
        packed = rounding.pack_within(inside, rounding.choose_steps(inside, budget), budget)
        for name in task.names(Role.LAYER):
            weight, own = task.tensors[name], parents.get(name)
            shared = weight - inside.get(name, 0) - (0 if own is None else task.store.value(own))
            if packed.get(name):
                own = rounded(own, weight, packed[name], task.label)
            if own is not None:
                task.keep_shared(name, shared, plus=own)
