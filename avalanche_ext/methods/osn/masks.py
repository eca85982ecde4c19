"""Eq. 1: each task learns a mask of the top share c of every layer. This is WSN, on which OSN builds.

Every weight has a score, and the mask is set where the scores are largest. A task reads W ⊙ mask. The scores learn as
if the mask were a smooth function of them, which is the straight-through gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from avalanche_ext.core.batched import as_numbers
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.part import Part, RoomWarning
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.roles import Role
from avalanche_ext.methods.osn.fast_masks import MaskedWeight, accumulate_gradients
from avalanche_ext.methods.osn.partition import Partition
from avalanche_ext.store.encodings import Anchored
from avalanche_ext.store.masks import Masks
from avalanche_ext.store.tasks import Store

REMASK_EVERY = 8
# The mask is final for the last part of a task, so that the weights can settle.
SETTLE_SHARE = 0.2
MASK_SEARCH = {"density": "0.1..0.7"}


class Subnetworks(Part):
    """Trains each weight through a mask, and freezes the weights that other tasks use, but for those that the
    `partition` shares.
    """

    roles, treatment = (Role.LAYER, Role.MATRIX), "masked"
    can_rewind = False
    _score_optimizer: torch.optim.Optimizer | None

    def __init__(self, density: float, score_lr: float, partition: Partition | None = None) -> None:
        self.density, self.score_lr, self.partition = density, score_lr, partition

    def start(self, task: CurrentTask, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        """The dense weight, the first mask, and the weights that other tasks use."""
        raise NotImplementedError

    def offset(self, task: CurrentTask, name: str) -> Tensor | None:
        """What the task adds to its masked weight while it trains."""
        return None

    def begin(self, task: CurrentTask) -> None:
        for name in task.names(*self.roles):
            dense, first_mask, used = self.start(task, name)
            base = task.initial[name] if task.pretrained else None
            if (offset := self.offset(task, name)) is not None:
                dense, base = dense + offset, offset if base is None else base + offset
            self.weights[name] = MaskedWeight(task.tensors.parameters[name], dense, base, self.density, first_mask)
            self.weights[name].freeze(used)
        if self.weights:
            self._score_optimizer = torch.optim.Adam([weight.scores for weight in self.weights.values()], fused=True)
        if self.partition is not None:
            self.partition.share(task, self.weights)

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return None

    def before_step(self, task: CurrentTask) -> None:
        self._follow_other_writers()

    def before_update(self, task: CurrentTask) -> None:
        if not self.final_masks:
            accumulate_gradients(self.weights.values(), task.passes.unless_overflowed)

    def constrain_step(self, task: CurrentTask) -> None:
        for weight in self.weights.values():
            weight.revert_frozen_weights()
        steps = task.step + 1
        is_final = steps >= int((1 - SETTLE_SHARE) * task.steps)
        if self.weights and not self.final_masks and (steps % REMASK_EVERY == 0 or is_final):
            self._remask(task, is_final)
        elif self.partition and self.partition.old_inputs and steps % REMASK_EVERY == 0:
            self._apply_updates()

    def after_step(self, task: CurrentTask) -> None:
        for weight in self.weights.values():
            weight.note_own_write()

    def finish(self, task: CurrentTask) -> None:
        for weight in self.weights.values():
            weight.drop_scores()
        self._follow_other_writers()
        self._apply_updates()
        self._fix_masks()

    def encode(self, task: CurrentTask) -> None:
        """The masks of up to eight tasks are Huffman-coded together, by `store/masks.py`."""
        self.mask_bytes = task.keep_masks(self.final_masks, task.pretrained) if self.final_masks else 0

    def release(self) -> None:
        self.weights: dict[str, MaskedWeight] = {}
        self.final_masks: Values = {}
        self.mask_bytes = 0
        self._score_optimizer = None

    def _remask(self, task: CurrentTask, final: bool) -> None:
        """Steps the scores, at a rate that follows the weights' schedule, and takes the top c again."""
        assert self._score_optimizer is not None
        for name, weight in self.weights.items():
            self._update(name, weight)
            weight.set_score_gradient()
            if not weight.weight.requires_grad:  # A frozen layer keeps its mask too.
                weight.scores.grad = None
        self._score_optimizer.param_groups[0]["lr"] = self.score_lr * task.rate_share
        self._score_optimizer.step()
        for weight in self.weights.values():
            if weight.weight.requires_grad:
                weight.remask(exact=final)
            else:
                weight.write_masked_weight(weight.mask)
        if final:
            self._fix_masks()

    def _apply_updates(self) -> None:
        for name, weight in self.weights.items():
            self._update(name, weight)
            weight.write_masked_weight(weight.mask)

    def _update(self, name: str, weight: MaskedWeight) -> None:
        """Afterwards the masked weight must be written again."""
        if self.partition is None:
            weight.dense += weight.summed_steps()
        else:
            self.partition.update(name, weight)

    def _fix_masks(self) -> None:
        self.final_masks = {name: weight.mask.bool() for name, weight in self.weights.items()}
        self._score_optimizer = None
        for weight in self.weights.values():
            weight.drop_scores()

    def _follow_other_writers(self) -> None:
        if any(weight.was_written_by_others() for weight in self.weights.values()):
            for weight in self.weights.values():
                weight.adopt_written_weight()


class SharedSubnetworks(Subnetworks):
    """WSN's and OSN's subnetworks: all tasks read one set of weights."""

    def __init__(
        self, density: float, score_lr: float, partition: Partition | None = None, anchored: bool = False
    ) -> None:
        super().__init__(density, score_lr, partition)
        self.anchored = anchored
        self._room = RoomWarning("They can only reuse old weights there. Lower `density`, or widen the model.")

    def start(self, task: CurrentTask, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        # A task starts from the last task's mask, since the weights have been trained to work together under that one.
        source = [task.label] if task.returning else task.earlier[-1:]
        return task.shared(name), task.mask(source[0], name) if source else None, task.used(name)

    def offset(self, task: CurrentTask, name: str) -> Tensor | None:
        """A returning task goes on with the correction that its kept directions gave it."""
        stored = task.store.tasks[task.label].get(name) if task.returning and self.anchored else None
        return task.store.value(stored) - task.store.value(stored.weight) if isinstance(stored, Anchored) else None

    def begin(self, task: CurrentTask) -> None:
        super().begin(task)
        shares = as_numbers([task.used(name).float().mean() for name in self.weights])
        self._room.check(task.label, dict(zip(self.weights, shares, strict=True)))

    def encode(self, task: CurrentTask) -> None:
        super().encode(task)
        for name, weight in self.weights.items():
            dense, shared = weight.dense.clone(), task.shared(name)
            if (offset := self.offset(task, name)) is not None:
                dense = shared + (dense - (shared + offset))  # In this order, a weight that has not moved stays exact.
            task.keep_shared(name, dense)
        self.weights = {}  # Measuring the task's inputs needs the memory.

    def fullness(self, store: Store) -> dict[str, float]:
        return {name: float(store.masks.union(name).float().mean()) for name in store.masks.shapes}


def capacity(masks: Masks, shared_fraction: Callable[[str], float]) -> float:
    """Section 4.4's CAP, (1 - S) + (1 - α) N / 32: the frozen weights and the coded masks, over all float32 weights.

    As in Table 3, shared weights count as free. So CAP is no measure of storage; `inference_bytes` is.
    """
    if not masks.groups:
        raise InputError("No task has a mask yet. Call capacity() after train().")
    used = {name: masks.union(name) for name in masks.shapes}
    counts = {name: int(mask.sum()) for name, mask in used.items()}
    frozen = sum(count - round(shared_fraction(name) * count) for name, count in counts.items())
    return (frozen + masks.nbytes() / 4) / sum(mask.numel() for mask in used.values())
