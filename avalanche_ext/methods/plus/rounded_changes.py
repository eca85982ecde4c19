"""Store what a task changed with that task, rounded to fit a number of bytes."""

import warnings

import torch
from torch import Tensor

from avalanche_ext.core import rounding
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.runner import require_finite
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.accuracy import Accuracy
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.osn.masks import Subnetworks
from avalanche_ext.store.encodings import Exact, Rounded, rounded, unmasked
from avalanche_ext.store.masks import through_mask

DEFAULT_BITS = 4
MIN_BITS = 0.125
# The last part of a task trains through the rounding, which then has room to move a little.
ROUNDED_SHARE = 0.1
HEADROOM = 0.96
# Switching to a task decodes its whole chain of changes, so a chain this long starts again from its first link.
MAX_CHAIN = 16
JUDGED_SAMPLES, MAX_ACCURACY_LOST = 256, 0.05
LORA_LEVELS = 15  # on each side of zero


def first_rounded_step(task: CurrentTask) -> int:
    return max(1, int((1 - ROUNDED_SHARE) * task.steps))


class RoundedChanges(Part):
    """`task_bytes` is the most that a task may add to `inference_bytes`. By default it gets 4 bits per weight."""

    roles, treatment = (Role.LAYER, Role.MATRIX, Role.HEAD), "rounded change per task"
    takes_thawed_tensors = True

    def __init__(self, task_bytes: int | None = None, subnetworks: Subnetworks | None = None) -> None:
        self.task_bytes, self.subnetworks = task_bytes, subnetworks

    def release(self) -> None:
        self._steps: dict[str, float] = {}
        self._references: dict[str, Tensor] = {}
        self._residuals: dict[str, Tensor] = {}
        self._parents: dict[str, Rounded | Exact | None] = {}
        self._unrounded_accuracy: float | None = None

    def begin(self, task: CurrentTask) -> None:
        masked = self.subnetworks.weights if self.subnetworks else ()
        self._mask_bytes = sum(task.tensors[name].numel() // 8 + 32 for name in masked)
        self._checked_budget(task)

    def _checked_budget(self, task: CurrentTask) -> int:
        """The bytes left for changes and masks. They shrink as training shows which buffers change."""
        tensors, names = task.tensors, task.matrices(*self.roles)
        weights = sum(tensors[name].numel() for name in names)
        exact = sum(tensors[name].nbytes for name in tensors.keys() - {*names} if not _is_stored_once(task, name))
        overhead = self._mask_bytes + 32 * len(names)
        least = exact + overhead + int(weights * MIN_BITS / 8)
        if self.task_bytes is not None and self.task_bytes < least:
            raise InputError(
                f"task_bytes={self.task_bytes} is too few: a task's biases, norm layers and buffers take {exact} "
                f"bytes, and its masks {self._mask_bytes}. Allow at least {least}."
            )
        return overhead + weights * DEFAULT_BITS // 8 if self.task_bytes is None else self.task_bytes - exact

    def constrain_step(self, task: CurrentTask) -> None:
        if task.step == 0:
            self._checked_budget(task)
        if task.step + 1 < first_rounded_step(task):
            return
        if not self._steps:
            self._unrounded_accuracy = self._accuracy(task)
            budget, changes = self._checked_budget(task), self._changes(task)
            self._steps = rounding.choose_steps(changes, int(HEADROOM * (budget - self._mask_bytes)))
            self._residuals = {name: torch.zeros_like(change) for name, change in changes.items()}
        # Straight through: what rounding drops is carried over to the next step.
        for name, step in self._steps.items():
            change = self._residuals[name].add_(task.tensors[name]).sub_(self._references[name])
            on_grid = rounding.levels(change, step).mul_(step)
            change.sub_(on_grid)
            torch.add(self._references[name], on_grid, out=task.tensors[name])

    def encode(self, task: CurrentTask) -> None:
        if not self._steps:  # Training has stopped before its rounded part.
            self._unrounded_accuracy = self._accuracy(task)
        budget = self._checked_budget(task) - (self.subnetworks.mask_bytes if self.subnetworks else 0)
        changes = self._changes(task)
        # Values on the grid would all survive a coarser one until, at twice the step, most vanish at once.
        for name, residual in self._residuals.items():
            changes[name] += residual
        steps = self._steps if self._steps.keys() == changes.keys() else rounding.choose_steps(changes, budget)
        packed = rounding.pack_within(changes, steps, budget)
        for name, change in changes.items():
            task.draft.keep(name, rounded(self._parents[name], change, packed[name], task.label))

    def after_storing(self, task: CurrentTask) -> None:
        before, after = self._unrounded_accuracy, self._accuracy(task)
        if before is not None and after is not None and before - after > MAX_ACCURACY_LOST:
            warnings.warn(
                f"Rounding task {task.key} to task_bytes={self.task_bytes} has lowered its training accuracy from "
                f"{before:.0%} to {after:.0%}. Allow more bytes, and learn the task again.",
                stacklevel=2,
            )

    def _accuracy(self, task: CurrentTask) -> float | None:
        """On the same training samples each time. It is measured only under a budget that the user has set."""
        if self.task_bytes is None:
            return None
        accuracy, trial = Accuracy(), task.trial()
        with private_randomness(task.store.device, "rounding"):
            for batch in task.data.batches(JUDGED_SAMPLES, JUDGED_SAMPLES):
                accuracy.add(trial.run(batch), batch[1], task.passes.targets)
        return accuracy.result()

    def _changes(self, task: CurrentTask) -> dict[str, Tensor]:
        masks = self.subnetworks.final_masks if self.subnetworks else {}
        for name in task.matrices(*self.roles):
            parent, weight = _parent(task, name), task.tensors[name]
            # Weights that were loaded, and not trained from here, may lie nearer to zero than to the parent's.
            if parent and task.step == 0 and (weight - task.store.value(parent)).norm() > weight.norm():
                parent = None
            if self.task_bytes is None and len(chain := _chain(parent)) >= MAX_CHAIN:  # A tight budget needs the chain.
                parent = chain[-1]
            self._parents[name] = parent
            reference = torch.zeros_like(task.tensors[name]) if parent is None else task.store.value(parent)
            if name in masks:
                reference = through_mask(reference, masks[name], task.initial[name] if task.pretrained else None)
            self._references[name] = reference
        changes = {name: task.tensors[name] - reference for name, reference in self._references.items()}
        require_finite(task.label, *changes.values())
        return changes


def _chain(encoding: Rounded | Exact | None) -> list[Rounded | Exact]:
    """The encoding, its parent, and so on."""
    chain = []
    while encoding is not None:
        chain.append(encoding)
        encoding = encoding.parent if isinstance(encoding, Rounded) else None
    return chain


def _is_stored_once(task: CurrentTask, name: str) -> bool:
    """Frozen weights, and buffers that stay as they came, such as position ids."""
    if task.role(name) != Role.BUFFER:
        return task.role(name) == Role.FROZEN and name not in task.thawed
    keeps_statistics = getattr(task.tensors.modules[owner(name)], "track_running_stats", False)
    return not keeps_statistics and torch.equal(task.tensors[name], task.initial[name])


def _parent(task: CurrentTask, name: str) -> Rounded | Exact | None:
    """A random initialisation is not worth storing: a task that starts from one rounds its weights themselves."""
    parent = task.inherited(name)
    if isinstance(parent, Rounded) and task.returning and parent.made_by == task.label and name in task.trained:
        parent = parent.parent  # The new change takes the old one's place, and its bytes.
    elif not isinstance(parent, Rounded | Exact):
        parent = _initial(task, name) if task.pretrained and task.role(name) != Role.HEAD else None
    return parent if parent and parent.form(task.store)[0] == list(task.tensors[name].shape) else None


def _initial(task: CurrentTask, name: str) -> Rounded | Exact | None:
    """A new LoRA adapter is zeros times random numbers. A rough copy of those serves as well as an exact one."""
    value, factor = task.initial[name], task.initial.get(name.replace(".lora_A.", ".lora_B."))
    if not value.any():
        return None
    if ".lora_A." not in name or factor is None or factor.any():
        return Exact(value)
    rough = rounded(None, value, rounding.pack(value, float(value.abs().max()) / LORA_LEVELS), None)
    root = unmasked(task.store.tasks[task.earlier[-1]].get(name, rough)) if task.earlier else rough
    root = _chain(root)[-1] if isinstance(root, Rounded) else root
    return root if isinstance(root, Rounded) and vars(root) == vars(rough) else rough
