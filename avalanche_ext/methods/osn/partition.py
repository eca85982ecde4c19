"""Eq. 2, 3, 6 and 7: a layer's weights are free, shared or frozen, and each kind takes its own step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.osn.fast_masks import MaskedWeight, top_share
from avalanche_ext.methods.osn.null_space import OldInputs

WARM_UP_SAMPLES, WARM_UP_BATCH = 512, 64


def eq3_importance(weight: Tensor, gradient: Tensor) -> Tensor:
    """Eq. 3: |w| + |∂L/∂w|. Of the weights that earlier tasks use, the most important are shared."""
    return weight.abs() + gradient.abs()


def eq6_projected_step(step: Tensor, shared: Tensor, null_space: NullSpace) -> Tensor:
    """ΔW = step ⊙ (1 - M) + (step ⊙ M ⊙ m) P. The first term is Eq. 2 and 7, and the second is Eq. 6.

    `shared` is M ⊙ m. `step` is the optimizer's, and is already zero at the frozen weights. It is overwritten.
    """
    shared_step = step * shared
    return step.sub_(shared_step).add_(null_space.project(shared_step))


class Partition(Part):
    """Lets the most important `fraction` of the weights in use learn again, in the null space of `old_inputs`.

    masks.py calls `share` once it has masked the weights, and `update` with each sum of steps.
    """

    def __init__(self, fraction: float, old_inputs: OldInputs | None, moves_finished_tasks: bool) -> None:
        self.fraction, self.old_inputs, self.moves_finished_tasks = fraction, old_inputs, moves_finished_tasks

    def release(self) -> None:
        self._shared: Values = {}
        self._null_spaces: dict[str, NullSpace] = {}

    def fraction_of(self, name: str) -> float:
        """Layers of unregistered types have no null space, so their weights in use stay frozen."""
        return self.fraction if self.old_inputs is None or name in self.old_inputs else 0

    def share(self, task: CurrentTask, weights: Mapping[str, MaskedWeight]) -> None:
        gradients = _warm_up_gradients(task, weights) if 0 < self.fraction < 1 and task.earlier else {}
        for name, weight in weights.items():
            if self.fraction_of(name):
                shared = weight.used()
                if gradients:
                    shared = top_share(eq3_importance(weight.dense, gradients[name]), self.fraction, among=shared)
                weight.unfreeze(shared)
                self._shared |= {} if self.old_inputs is None else {name: shared.to(torch.uint8)}

    def before_backward(self, task: CurrentTask) -> None:
        """Sets up P, which the task's first step does for all."""
        if self.old_inputs is not None and not self._null_spaces:
            for name in self._shared:
                transposed = is_transposed(task.tensors.modules[owner(name)])
                self._null_spaces[name] = self.old_inputs.null_space(name, transposed)

    def finish(self, task: CurrentTask) -> None:
        if not task.step:  # Weights that were loaded had no backward pass.
            self.before_backward(task)

    def update(self, name: str, weight: MaskedWeight) -> None:
        step, null_space = weight.summed_steps(), self._null_spaces.get(name)
        weight.dense += step if null_space is None else eq6_projected_step(step, self._shared[name], null_space)

    def encode(self, task: CurrentTask) -> None:
        self.release()  # Measuring the task's inputs needs the memory.


def _warm_up_gradients(task: CurrentTask, masked: Mapping[str, MaskedWeight]) -> Values:
    """The gradient of the mean loss, over a warm-up that moves nothing."""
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
    return {name: task.passes.mean_over_processes(total) / max(samples, 1) for name, total in gradients.items()}
