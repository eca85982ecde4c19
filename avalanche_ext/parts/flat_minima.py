"""OSN's sharpness-aware training (Eq. 8) on real and mixed samples (Eq. 9)."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from avalanche_ext.arguments import Sharpness
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.sharpness import ascend
from avalanche_ext.core.tree import Values
from avalanche_ext.errors import require
from avalanche_ext.inspection.attributes import is_watched
from avalanche_ext.inspection.nests import Nest, map_tensors, row_count, take_rows, tensors_in
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.subnetworks import Subnetworks
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.training.host import Batch


class MixedBatch:
    """Each sample mixed with a random partner, in the proportion γ. Token ids and other whole numbers stay."""

    def __init__(self, batch: Batch, gamma: float) -> None:
        partner = torch.randperm(row_count(batch), device=next(tensors_in(batch)).device)

        def mixed(x: Tensor) -> Tensor:
            return x.index_select(0, partner).lerp_(x, gamma) if x.is_floating_point() and x.dim() else x

        self.gamma, self.x = gamma, map_tensors(batch[0], mixed)
        self.own, self.partners = [self.x, *batch[1:]], [self.x, *take_rows(batch[1:], partner)]

    def loss(self, loss_on: Callable[[Batch], Tensor]) -> Tensor:
        """For cross-entropy this equals the loss on Eq. 9's mixed labels, and it needs no soft targets."""
        return torch.lerp(loss_on(self.partners), loss_on(self.own), self.gamma)


@dataclass(kw_only=True, eq=False)
class FlatMinima(Sharpness, Part):
    """Our passes come first and Avalanche's own last, so that other plugins run once per step, see only that pass,
    and have their penalties count in the gradient that is used.
    """

    subnetworks: Subnetworks | None = None  # whose masks the ascent keeps to
    on_first_task: bool = True

    def release(self) -> None:
        self._mixed: MixedBatch | None = None
        self._mixed_outputs: Nest = None
        self._moved: list[tuple[Tensor, Tensor]] = []
        self._statistics: Values = {}

    def begin(self, task: CurrentTask) -> None:
        self._is_on = self.on_first_task or any(other != task.label for other in task.earlier)
        self._one_pass = self._is_on and bool(self.mixup_weight) and _rows_can_share_a_pass(task)

    def before_step(self, task: CurrentTask) -> None:
        if not self._is_on or task.step % self.ascent_every or (batch := task.batch) is None:
            return
        if self.mixup_weight and any(x.is_floating_point() for x in tensors_in(batch[0])):
            require(not task.caller.has_own_loss, "mixup_weight", self.mixup_weight, "0 where there is no criterion")
            self._mixed = MixedBatch(batch, random.betavariate(self.mixup_alpha, self.mixup_alpha))
            task.caller.appended = self._mixed.x if self._one_pass else None
        if self.rho:
            self._ascend(task, batch)
        if self._mixed is not None and not self._one_pass:
            statistics = task.tensors.snapshot_buffers()
            self._mixed_outputs = task.caller.outputs(self._mixed.own)
            for name, value in statistics.items():
                task.tensors[name].data = value  # A write in place would spoil the graph.

    def _ascend(self, task: CurrentTask, batch: Batch) -> None:
        loss = task.caller.loss(batch, task.caller.outputs(batch))
        self._statistics = task.tensors.snapshot_buffers()
        if self._mixed is not None:
            outputs = task.caller.appended_outputs if self._one_pass else task.caller.outputs(self._mixed.own)
            loss = loss + self._mixed_loss(task, self._mixed, outputs)
        scaling = task.caller.runner.scaling
        scaling.scaled(loss).backward()  # The ascent has a length of its own, so the scale needs no undoing.
        masked = self.subnetworks.weights if self.subnetworks else {}
        weights, gradients = [], []
        for name, weight in task.tensors.parameters.items():
            if weight.grad is not None and name in task.trained:
                gradient = weight.grad.to_dense()
                weights.append(weight)
                gradients.append(gradient.mul_(masked[name].mask) if name in masked else gradient)
            weight.grad = None
        if not scaling.has_overflowed(gradients):
            self._moved = list(zip(weights, ascend(weights, gradients, self.rho), strict=True))

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        if self._mixed is None:
            return None
        outputs = task.caller.appended_outputs if self._one_pass else self._mixed_outputs
        task.caller.appended = task.caller.appended_outputs = None
        return self._mixed_loss(task, self._mixed, outputs)

    @torch.no_grad()
    def constrain_gradient(self, task: CurrentTask) -> None:
        for weight, value in self._moved:
            weight.copy_(value)
        if self._statistics:  # Running statistics see each batch once, unmixed and unperturbed.
            task.tensors.assign(self._statistics)
        self.release()

    def _mixed_loss(self, task: CurrentTask, mixed: MixedBatch, outputs: Nest) -> Tensor:
        return self.mixup_weight * mixed.loss(lambda batch: task.caller.loss(batch, outputs))


def _rows_can_share_a_pass(task: CurrentTask) -> bool:
    """Mixed samples ride along with the real ones only where no layer and no other code could tell."""
    tensors, example = task.tensors, task.caller.example
    has_statistics = any(tensors[name].is_floating_point() for name in tensors.buffers)
    if has_statistics or any(isinstance(module, _BatchNorm) for module in tensors.modules.values()):
        return False
    if example is None or not isinstance(example[0], Tensor) or not task.caller.is_plain or task.data.fixed_size:
        return False
    trial, outputs = task.trial(), []
    trial.tensors.model.train()
    with private_randomness(task.store.device):
        watched = is_watched(trial.tensors, lambda: outputs.append(trial.run(example)))
    return not watched and isinstance(outputs[0], Tensor) and outputs[0].shape[:1] == example[0].shape[:1]
