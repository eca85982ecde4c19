"""Eq. 8 and 9: take each gradient at the worst weights within ρ, on the real batch and on a mixed one."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from avalanche_ext.arguments import Amount, Count, Positive, check_fields
from avalanche_ext.core.batched import clone_all, copy_all
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import require
from avalanche_ext.inspection.attributes import is_watched
from avalanche_ext.inspection.nests import Nest, map_tensors, row_count, take_rows, tensors_in
from avalanche_ext.methods.osn.masks import Subnetworks


@torch.no_grad()
def ascend(weights: Sequence[Tensor], gradients: Sequence[Tensor], radius: float) -> list[Tensor]:
    """Eq. 8's worst δ is, to first order, the gradient scaled to the length ρ. Adds it, and returns the old weights."""
    before = clone_all(weights)
    torch._foreach_mul_(list(gradients), radius / torch.nn.utils.get_total_norm(gradients).clamp(min=1e-12))
    torch._foreach_add_(list(weights), list(gradients))
    return before


class MixedBatch:
    """Eq. 9: each sample is mixed with a random partner, in the proportion γ. Token ids are not mixed."""

    def __init__(self, batch: Batch, gamma: float) -> None:
        partner = torch.randperm(row_count(batch), device=next(tensors_in(batch)).device)

        def mixed(x: Tensor) -> Tensor:
            return x.index_select(0, partner).lerp_(x, gamma) if x.is_floating_point() and x.dim() else x

        self.gamma, self.x = gamma, map_tensors(batch[0], mixed)
        self.own, self.partners = [self.x, *batch[1:]], [self.x, *take_rows(batch[1:], partner)]
        self.outputs: Nest = None

    def loss(self, loss_on: Callable[[Batch], Tensor]) -> Tensor:
        """For cross-entropy this equals the loss on the mixed labels, and it needs no soft targets."""
        return torch.lerp(loss_on(self.partners), loss_on(self.own), self.gamma)


@dataclass(kw_only=True, eq=False)
class FlatMinima(Part):
    """Sharpness-aware steps on real and mixed samples. `OSN` describes the first four arguments.

    Our passes come first and Avalanche's own pass last. So other plugins run once per step, see only that pass, and
    have their penalties count in the gradient that is used.
    """

    rho: Amount = 0.05
    mixup_weight: Amount = 0.1
    mixup_alpha: Positive = 20.0
    ascent_every: Count = 1
    subnetworks: Subnetworks | None = None  # whose masks the ascent keeps to
    on_first_task: bool = True

    def __post_init__(self) -> None:
        check_fields(self)

    @staticmethod
    def of(method: Any, masks: Subnetworks, on_first_task: bool) -> "FlatMinima":
        given = {name: getattr(method, name) for name in ("rho", "mixup_weight", "mixup_alpha", "ascent_every")}
        return FlatMinima(subnetworks=masks, on_first_task=on_first_task, **given)

    def begin(self, task: CurrentTask) -> None:
        self._mixed: MixedBatch | None = None
        self._is_on = self.on_first_task or any(other != task.label for other in task.earlier)
        self._shares_pass = self._is_on and bool(self.mixup_weight) and _rows_can_share_a_pass(task)

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return "OSN's Eq. 8 and 9 (rho=0 and mixup_weight=0 switch them off)" if self._is_on else None

    def before_step(self, task: CurrentTask) -> None:
        if not self._is_on or task.step % self.ascent_every or (batch := task.batch) is None:
            return
        if self.mixup_weight and any(x.is_floating_point() for x in tensors_in(batch[0])):
            require(not task.passes.have_own_loss, "mixup_weight", self.mixup_weight, "0 where there is no criterion")
            self._mixed = MixedBatch(batch, random.betavariate(self.mixup_alpha, self.mixup_alpha))
        if self.rho:
            self._ascend(task, batch)
        if self._mixed is not None and not self._shares_pass:
            statistics = task.tensors.snapshot_buffers()
            self._mixed.outputs = task.passes.outputs(self._mixed.own)
            for name, value in statistics.items():
                task.tensors[name].data = value  # A write in place would spoil the graph.

    def around_forward(self, task: CurrentTask, forward: Callable[[Batch], Nest], batch: Batch) -> Nest:
        """Where it changes no result, the mixed samples join the real ones, which saves a pass."""
        if self._mixed is None or not self._shares_pass:
            return forward(batch)
        both = forward([torch.cat([batch[0], self._mixed.x]), *batch[1:]])
        outputs, self._mixed.outputs = both.split([len(batch[0]), len(self._mixed.x)])
        return outputs

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        if self._mixed is None:
            return None
        return self.mixup_weight * self._mixed.loss(partial(task.passes.loss, outputs=self._mixed.outputs))

    @torch.no_grad()
    def constrain_gradient(self, task: CurrentTask) -> None:
        copy_all(self._ascended, self._before_ascent)
        if self._statistics:  # Running statistics see each batch once, unmixed and unperturbed.
            task.tensors.assign(self._statistics)
        self.release()

    def release(self) -> None:
        self._mixed = None
        self._ascended: list[Tensor] = []
        self._before_ascent: list[Tensor] = []
        self._statistics: Values = {}

    def _ascend(self, task: CurrentTask, batch: Batch) -> None:
        loss = task.passes.loss(batch, self.around_forward(task, task.passes.outputs, batch))
        self._statistics = task.tensors.snapshot_buffers()
        gradients: Values = {}
        if self._mixed is not None and not self._shares_pass:  # One pass at a time needs half the memory.
            gradients, loss = _gradients(task, loss, {}), loss.new_zeros(())
            self._mixed.outputs = task.passes.outputs(self._mixed.own)
        if (mixed_loss := self.shape_loss(task)) is not None:
            loss = loss + mixed_loss
        gradients = _gradients(task, loss, gradients)
        for name, masked in self.subnetworks.weights.items() if self.subnetworks else ():
            if name in gradients:
                gradients[name].mul_(masked.mask)
        if gradients:
            self._ascended = [task.tensors[name] for name in gradients]
            finite = task.passes.unless_overflowed(list(gradients.values()))
            self._before_ascent = ascend(self._ascended, finite, self.rho)


def _gradients(task: CurrentTask, loss: Tensor, so_far: Values) -> Values:
    """The trained weights' gradients, plus those `so_far`. The ascent has its own length, so a loss scale can stay."""
    task.passes.backward(loss)
    gradients = {}
    for name, weight in task.tensors.parameters.items():
        if weight.grad is not None and name in task.trained:
            gradients[name] = weight.grad.to_dense()
        weight.grad = None
    if both := [name for name in gradients if name in so_far]:
        torch._foreach_add_([gradients[name] for name in both], [so_far[name] for name in both])
    return so_far | gradients


def _rows_can_share_a_pass(task: CurrentTask) -> bool:
    """Whether no layer and no other code could tell that a batch has grown by the mixed samples."""
    tensors, example = task.tensors, task.passes.example
    has_statistics = any(tensors[name].is_floating_point() for name in tensors.buffers)
    if has_statistics or any(isinstance(module, _BatchNorm) for module in tensors.modules.values()):
        return False
    if not isinstance(example[0], Tensor) or not task.passes.are_direct or task.data.fixed_size:
        return False
    trial, outputs = task.trial(), []
    trial.tensors.model.train()
    with private_randomness(task.store.device):
        watched = is_watched(trial.tensors, lambda: outputs.append(trial.run(example)))
    return not watched and isinstance(outputs[0], Tensor) and outputs[0].shape[:1] == example[0].shape[:1]
