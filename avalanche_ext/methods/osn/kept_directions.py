"""Our addition to OSN, which makes its Lemma 3.1 hold under masks where it matters most.

Eq. 6 makes a layer's change D orthogonal to old inputs x. But an old task computes (D ⊙ mask) x with its own mask, and
that is not zero. Nearly all of this damage lies along the task's few strongest input directions U. Let V be the task's
weight, W ⊙ mask. A finished task keeps U and its outputs Y = V U, and from then on reads the weight V + (Y - V U) U⁺.
"""

from torch import Tensor

from avalanche_ext.core.directions import in_8_bits
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.osn.null_space import OldInputs
from avalanche_ext.store.encodings import Anchor, Anchored, Masked, anchor


def strongest_directions(inputs: InputGram, count: int) -> Tensor:
    """The top eigenvectors (groups, width, r) in 8 bits. There are fewer than `count` if the inputs span fewer."""
    return in_8_bits(inputs.strongest(count))


class KeptDirections(Part):
    """Anchors each projected weight of a task along its `count` strongest input directions. No step is changed."""

    def __init__(self, count: int, samples: int, old_inputs: OldInputs | None) -> None:
        self.count, self.samples, self.old_inputs = count, samples, old_inputs

    def choose_start(self, task: CurrentTask) -> None:
        """Tasks from a file without kept directions are anchored before a new task can move their weights."""
        known = self.old_inputs.state["inputs"] if self.old_inputs else {}
        for name, rows in known.items():
            others = [old for old in task.earlier if old != task.label]
            if bare := [old for old in others if isinstance(task.store.tasks[old].get(name), Masked)]:
                # Only the sum of their Gram matrices is known, so these tasks share one set of directions.
                directions = strongest_directions(InputGram().add(rows), self.count * len(bare))
                for old in bare if directions.numel() else ():
                    masked = task.store.tasks[old][name]
                    kept = _anchor(task, name, task.store.value(masked), directions)
                    task.draft.revise(old, {name: Anchored(masked, *kept)})

    def encode(self, task: CurrentTask) -> None:
        with private_randomness(task.store.device):
            for name, inputs in task.layer_inputs(task.names(Role.LAYER), self.samples):
                if (directions := strongest_directions(inputs, self.count)).numel():
                    task.draft.keep_anchor(name, _anchor(task, name, task.tensors[name], directions))


def _anchor(task: CurrentTask, name: str, weight: Tensor, directions: Tensor) -> Anchor:
    return anchor(weight, directions, is_transposed(task.tensors.modules[owner(name)]))
