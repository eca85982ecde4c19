"""OSN's sharpness-aware training (Eq. 8) on real and mixed samples (Eq. 9)."""

import random
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from avalanche_ext.core.sharpness import MixedBatch, ascend, mix
from avalanche_ext.core.slots import Values
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy
from avalanche_ext.plugins.subnetworks import Subnetworks


class FlatMinima(MethodPlugin):
    """The ascent comes first and Avalanche's own pass second, so that other plugins run once per step and their
    penalties count in the gradient that is used.
    """

    def __init__(self, subnetworks: Subnetworks, rho: float, mixup_weight: float, mixup_alpha: float) -> None:
        super().__init__()
        require(rho >= 0, "rho", rho, "at least 0")
        require(mixup_weight >= 0, "mixup_weight", mixup_weight, "at least 0")
        require(mixup_alpha > 0, "mixup_alpha", mixup_alpha, "positive")
        self.subnetworks, self.rho, self.mixup_weight, self.mixup_alpha = subnetworks, rho, mixup_weight, mixup_alpha
        self.release()

    def release(self) -> None:
        self._mixed: MixedBatch | None = None
        self._moved: list[tuple[Tensor, Tensor]] = []
        self._statistics: Values | None = None

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        # Real and mixed samples can share a forward pass unless a layer keeps or uses batch statistics.
        slots = strategy.task.slots
        has_statistics = any(slots[name].is_floating_point() for name in slots.buffers)
        self._one_pass = not has_statistics and not any(isinstance(m, _BatchNorm) for m in slots.modules.values())

    def before_forward(self, strategy: Strategy, **kwargs: Any) -> None:
        task, x, y = strategy.task, strategy.mb_x, strategy.mb_y
        if not (self.rho or self.mixup_weight) or task.label not in strategy.batch_tasks():
            return
        if len(strategy.batch_tasks()) > 1:
            own = strategy.mb_task_id == task.label
            x, y = x[own], y[own]
        if self.mixup_weight and x.is_floating_point():  # Token ids cannot be mixed.
            self._mixed = mix(x, y, random.betavariate(self.mixup_alpha, self.mixup_alpha))
            task.passenger = self._mixed.x if self._one_pass else None
        if self.rho:
            self._ascend(strategy, x, y)

    def _ascend(self, strategy: Strategy, x: Tensor, y: Tensor) -> None:
        task = strategy.task
        with strategy.autocast():
            loss = strategy._criterion(strategy.logits(x, task.label), y)
        self._statistics = task.slots.snapshot_buffers()
        if self._mixed is not None:
            loss = loss + self._mixed_loss(strategy, self._mixed)
        loss.backward()
        weights, gradients = [], []
        for name, weight in task.slots.parameters.items():
            if weight.grad is not None and name in task.trained:
                masked, gradient = self.subnetworks.weights.get(name), weight.grad.to_dense()
                weights.append(weight)
                gradients.append(gradient if masked is None else gradient.mul_(masked.mask))
            weight.grad = None
        self._moved = list(zip(weights, ascend(weights, gradients, self.rho), strict=True))

    def before_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._mixed is not None:
            if self._statistics is None:
                self._statistics = strategy.task.slots.snapshot_buffers()
            strategy.loss += self._mixed_loss(strategy, self._mixed)

    @torch.no_grad()
    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        for weight, value in self._moved:
            weight.copy_(value)
        if self._statistics:  # Running statistics see each batch once, unmixed and unperturbed.
            strategy.task.slots.assign(self._statistics)
        strategy.task.passenger = strategy.task.passenger_logits = None
        self.release()

    def _mixed_loss(self, strategy: Strategy, mixed: MixedBatch) -> Tensor:
        task = strategy.task
        logits = strategy.run_model(mixed.x, task.label) if task.passenger_logits is None else task.passenger_logits
        with strategy.autocast():
            return self.mixup_weight * mixed.loss(strategy._criterion, logits)
