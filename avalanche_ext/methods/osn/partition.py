"""Eq. 2, 3, 6 and 7: a layer's weights are free, shared or frozen, and each kind takes its own step."""

from functools import partial

import torch
from torch import Tensor

from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.osn.fast_masks import top_share
from avalanche_ext.methods.osn.masks import Subnetworks
from avalanche_ext.methods.osn.null_space import OldInputs

WARM_UP_SAMPLES, WARM_UP_BATCH = 512, 64


def projected_step(shared: Tensor, null_space: NullSpace, step: Tensor) -> Tensor:
    """ΔW = step ⊙ (1 - M) + (step ⊙ M ⊙ m) P. The first term is Eq. 2 and 7, and the second is Eq. 6.

    `shared` is M ⊙ m. `step` is the optimizer's, and is already zero at the frozen weights. It is overwritten.
    """
    shared_step = step * shared
    return step.sub_(shared_step).add_(null_space.project(shared_step))


class Partition(Part):
    """Lets the most important `fraction` of the weights in use learn again, in the null space of `old_inputs`."""

    def __init__(
        self, masks: Subnetworks, fraction: float, old_inputs: OldInputs | None, moves_finished_tasks: bool
    ) -> None:
        self.masks, self.fraction, self.old_inputs = masks, fraction, old_inputs
        self.moves_finished_tasks = moves_finished_tasks

    def fraction_of(self, name: str) -> float:
        """Layers of unregistered types have no null space, so their weights in use stay frozen."""
        return self.fraction if self.old_inputs is None or name in self.old_inputs else 0

    def begin(self, task: CurrentTask) -> None:
        importance = self._importance(task) if self.fraction < 1 and task.earlier else {}
        for name, weight in self.masks.weights.items():
            if self.fraction_of(name):
                used = weight.used()
                shared = top_share(importance[name], self.fraction, among=used) if importance else used
                weight.unfreeze(shared)
                if self.old_inputs is not None:  # Until P is set up, no change of a shared weight counts.
                    self._awaiting_projection[name], weight.constrain = shared, partial(torch.mul, ~shared)

    def before_backward(self, task: CurrentTask) -> None:
        while self._awaiting_projection and self.old_inputs is not None:
            name, shared = self._awaiting_projection.popitem()
            transposed = is_transposed(task.tensors.modules[owner(name)])
            null_space = self.old_inputs.null_space(name, transposed)
            self.masks.weights[name].constrain = partial(projected_step, shared.to(torch.uint8), null_space)

    def release(self) -> None:
        self._awaiting_projection: dict[str, Tensor] = {}

    def _importance(self, task: CurrentTask) -> dict[str, Tensor]:
        """Eq. 3: |w| + |∂L/∂w|, with the gradient of the mean loss over a warm-up that moves nothing."""
        masked = self.masks.weights
        weights = {name: each.weight for name, each in masked.items() if each.weight.requires_grad}
        gradients = {name: torch.zeros_like(each.dense) for name, each in masked.items()}
        buffers, samples = task.tensors.snapshot_buffers(), 0
        for batch in task.data.batches(WARM_UP_SAMPLES, WARM_UP_BATCH, with_gradients=True) if weights else ():
            task.passes.loss(batch, task.passes.outputs(batch)).backward()
            for name, weight in weights.items():
                if weight.grad is not None:
                    gradients[name].add_(weight.grad.to_dense(), alpha=row_count(batch))
            task.tensors.model.zero_grad()
            samples += row_count(batch)
        task.tensors.assign(buffers)
        means = {name: task.passes.mean_over_processes(total) / max(samples, 1) for name, total in gradients.items()}
        return {name: each.dense.abs() + means[name].abs() for name, each in masked.items()}
