"""A learnt mask per task (WSN), and OSN's partition of the weights into frozen, shared and free ones."""

from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.masks import MaskedWeight, top_share
from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.old_inputs import OldInputs
from avalanche_ext.parts.part import Part, RoomWarning
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.store.encodings import Anchored
from avalanche_ext.store.tasks import Store

REMASK_EVERY = 8
# The mask is final for the last part of a task, so that the weights can settle.
SETTLE_SHARE = 0.2
WARM_UP_SAMPLES, WARM_UP_BATCH = 512, 64


class Subnetworks(Part):
    """Trains each weight through a mask. With `old_inputs`, the shared weights move in their null space."""

    roles, treatment = (Role.LAYER, Role.MATRIX), "masked"

    def __init__(
        self, density: float, score_lr: float, shared_fraction: float = 0, old_inputs: OldInputs | None = None
    ) -> None:
        self.density, self.score_lr, self.shared_fraction = density, score_lr, shared_fraction
        self.old_inputs = old_inputs

    def __getstate__(self) -> dict[str, Any]:
        # Unpickled weights count their versions afresh, which must not look like another plugin's write.
        return vars(self) | {"_version": self._version - self._weights_version()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._version += self._weights_version()

    def start(self, task: CurrentTask, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        """The dense weight, the first mask, and the weights that other tasks use."""
        raise NotImplementedError

    def offset(self, task: CurrentTask, name: str) -> Tensor | None:
        """What the task adds to its masked weight while it trains."""
        return None

    def release(self) -> None:
        self.weights: dict[str, MaskedWeight] = {}
        self.masks: Values = {}  # once they are final
        self._score_optimizer: torch.optim.Optimizer | None = None
        self._version = self.mask_bytes = 0

    def begin(self, task: CurrentTask) -> None:
        used = {}
        for name in task.names(*self.roles):
            dense, start, used[name] = self.start(task, name)
            base = task.initial[name] if task.plan["pretrained"] else None
            if (offset := self.offset(task, name)) is not None:
                dense, base = dense + offset, offset if base is None else base + offset
            self.weights[name] = MaskedWeight(task.tensors.parameters[name], dense, base, self.density, start)
        importance = self._importance(task) if 0 < self.shared_fraction < 1 and task.earlier else {}
        for name, weight in self.weights.items():
            may_share = self.may_share(name)
            shared = used[name] & may_share
            if may_share and importance:
                shared = top_share(importance[name], self.shared_fraction, among=used[name])
            weight.partition(used[name], shared)
            if may_share and self.old_inputs is not None:
                weight.null_space = self.old_inputs.null_space(task, name)
        if self.weights:
            self._score_optimizer = torch.optim.Adam([weight.scores for weight in self.weights.values()], fused=True)
        self._first_lr = float(task.optimizer.param_groups[0]["lr"])
        self._version = self._weights_version()

    def may_share(self, name: str) -> bool:
        # In OSN, a weight whose inputs no rule describes has no null space to move in.
        return self.shared_fraction > 0 and (self.old_inputs is None or name in self.old_inputs)

    def _importance(self, task: CurrentTask) -> dict[str, Tensor]:
        """Eq. 3, |w| + |∂L/∂w|, with the gradient of the mean loss over a warm-up that moves nothing."""
        weights = {name: masked.weight for name, masked in self.weights.items() if masked.weight.requires_grad}
        gradients = {name: torch.zeros_like(masked.dense) for name, masked in self.weights.items()}
        buffers, samples = task.tensors.snapshot_buffers(), 0
        for batch in task.data.batches(WARM_UP_SAMPLES, WARM_UP_BATCH, with_gradients=True) if weights else ():
            task.caller.loss(batch, task.caller.outputs(batch)).backward()
            for name, weight in weights.items():
                if weight.grad is not None:
                    gradients[name].add_(weight.grad.to_dense(), alpha=row_count(batch))
            task.tensors.model.zero_grad()
            samples += row_count(batch)
        task.tensors.assign(buffers)
        return {name: w.dense.abs() + gradients[name].abs() / max(samples, 1) for name, w in self.weights.items()}

    def before_step(self, task: CurrentTask) -> None:
        self._follow_other_writers()

    def before_update(self, task: CurrentTask) -> None:
        gradients = (parameter.grad for parameter in task.tensors.parameters.values())
        if not self.masks and not task.caller.runner.scaling.has_overflowed(gradients):
            for weight in self.weights.values():
                weight.note_gradient()

    def constrain_step(self, task: CurrentTask) -> None:
        for weight in self.weights.values():
            weight.hold()
        steps = task.step + 1
        is_final = steps >= int((1 - SETTLE_SHARE) * task.steps)
        if self.weights and not self.masks and (steps % REMASK_EVERY == 0 or is_final):
            self._remask(task, is_final)
        elif self.old_inputs is not None and steps % REMASK_EVERY == 0:
            self._absorb()

    def after_step(self, task: CurrentTask) -> None:
        self._version = self._weights_version()

    def finish(self, task: CurrentTask) -> None:
        for weight in self.weights.values():
            weight.drop_scores()
        self._follow_other_writers()
        self._absorb()
        self._fix_masks()
        self._version = self._weights_version()

    def encode(self, task: CurrentTask) -> None:
        self.mask_bytes = task.keep_masks(self.masks, task.plan["pretrained"]) if self.masks else 0

    def _remask(self, task: CurrentTask, final: bool) -> None:
        assert self._score_optimizer is not None
        for weight in self.weights.values():
            weight.absorb()
            weight.set_score_gradient()
        schedule = float(task.optimizer.param_groups[0]["lr"]) / self._first_lr if self._first_lr else 1
        self._score_optimizer.param_groups[0]["lr"] = self.score_lr * schedule
        self._score_optimizer.step()
        for weight in self.weights.values():
            weight.remask(exact=final)
        if final:
            self._fix_masks()

    def _absorb(self) -> None:
        for weight in self.weights.values():
            weight.absorb()
            weight.keep_mask()

    def _fix_masks(self) -> None:
        self.masks, self._score_optimizer = {name: weight.mask.bool() for name, weight in self.weights.items()}, None
        for weight in self.weights.values():
            weight.drop_scores()

    def _follow_other_writers(self) -> None:
        if self._weights_version() != self._version:
            for weight in self.weights.values():
                weight.adopt()

    def _weights_version(self) -> int:
        return sum(weight.weight._version for weight in self.weights.values())


class SharedSubnetworks(Subnetworks):
    """WSN and OSN: all tasks read one set of weights."""

    keeps_directions = False  # for a checkpoint from before there were any

    def __init__(
        self,
        density: float,
        score_lr: float,
        shared_fraction: float = 0,
        old_inputs: OldInputs | None = None,
        keeps_directions: bool = False,
    ) -> None:
        super().__init__(density, score_lr, shared_fraction, old_inputs)
        self.moves_finished_tasks, self.keeps_directions = shared_fraction > 0, keeps_directions
        self._room = RoomWarning("They can only reuse old weights there. Lower `density`, or widen the model.")

    def start(self, task: CurrentTask, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        # The shared weights were trained to work under the last task's mask, and under no random one.
        source = [task.label] if task.returning else task.earlier[-1:]
        return task.shared(name), task.mask(source[0], name) if source else None, task.used(name)

    def offset(self, task: CurrentTask, name: str) -> Tensor | None:
        """A returning task goes on with the correction that its kept directions gave it."""
        stored = task.store.tasks[task.label].get(name) if task.returning and self.keeps_directions else None
        return task.store.value(stored) - task.store.value(stored.weight) if isinstance(stored, Anchored) else None

    def begin(self, task: CurrentTask) -> None:
        super().begin(task)
        self._room.check(task.label, {name: float(task.used(name).float().mean()) for name in self.weights})

    def encode(self, task: CurrentTask) -> None:
        super().encode(task)
        for name, weight in self.weights.items():
            dense, shared = weight.dense.clone(), task.shared(name)
            if (offset := self.offset(task, name)) is not None:
                dense = shared + (dense - (shared + offset))  # In this order, a weight that has not moved stays exact.
            task.keep_shared(name, dense)

    def fullness(self, store: Store) -> dict[str, float]:
        return {name: float(store.masks.union(name).float().mean()) for name in store.masks.shapes}

    def capacity(self, store: Store) -> float:
        used = {name: store.masks.union(name) for name in store.masks.shapes}
        counts = {name: int(mask.sum()) for name, mask in used.items()}
        frozen = sum(n - round(self.shared_fraction * n) if self.may_share(name) else n for name, n in counts.items())
        return (frozen + store.masks.nbytes() / 4) / sum(mask.numel() for mask in used.values())


class OwnSubnetworks(Subnetworks):
    """OSNPlus: a task starts from its parent's mask and values, and keeps its own."""

    def start(self, task: CurrentTask, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        initial, parent = task.initial[name], task.inherited(name)
        if parent is None:
            return initial, None, torch.zeros_like(initial, dtype=torch.bool)
        start, dense = task.mask(task.parents[name], name), task.store.value(parent)
        return torch.where(start | (dense != 0), dense, initial), start, start & (not task.returning)
