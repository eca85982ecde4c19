"""A learnt mask per task (WSN), and OSN's partition of the weights into frozen, shared and free ones."""

from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.masks import MaskedWeight, top_share
from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.core.subspace import InputGram, NullSpace, new_basis
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy, planned_steps, sample_batches, warn_if_full
from avalanche_ext.plugins.bases import task_grams

REMASK_EVERY = 8
# The mask is final for the last part of a task, so that the weights can settle.
SETTLE_SHARE = 0.2
WARM_UP_SAMPLES = 512


class Subnetworks(MethodPlugin):
    """With `energy`, shared weights move in the null space of `state["inputs"]`, all earlier tasks' inputs."""

    def __init__(
        self,
        density: float,
        score_lr: float,
        shared_fraction: float = 0,
        energy: float | None = None,
        basis_samples: int = 1000,
    ) -> None:
        super().__init__()
        require(0 < density <= 1, "density", density, "in (0, 1]")
        require(score_lr >= 0, "score_lr", score_lr, "at least 0")
        require(0 <= shared_fraction <= 1, "shared_fraction", shared_fraction, "in [0, 1]")
        require(energy is None or 0 < energy <= 1, "energy", energy, "in (0, 1] or None")
        require(basis_samples > 0, "basis_samples", basis_samples, "positive")
        self.density, self.score_lr, self.shared_fraction = density, score_lr, shared_fraction
        self.energy, self.basis_samples = energy if shared_fraction else None, basis_samples
        self.state = {"inputs": {}}
        self.release()

    def release(self) -> None:
        self.weights: dict[str, MaskedWeight] = {}
        self._score_optimizer: torch.optim.Optimizer | None = None
        self._version = self._learn_masks_until = 0

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        used = {}
        for name in task.names(Policy.MASKED, Policy.MASKED_ROUNDED):
            dense, start, used[name] = self._start(strategy, name)
            self.weights[name] = MaskedWeight(
                task.slots.parameters[name], dense, memory.base(name), self.density, start
            )
        importance = self._importance(strategy) if 0 < self.shared_fraction < 1 and memory.tasks else {}
        for name, weight in self.weights.items():
            may_share = self._may_share(name)
            shared = used[name] & may_share
            if may_share and importance:
                shared = top_share(importance[name], self.shared_fraction, among=used[name])
            weight.partition(used[name], shared)
            if may_share and self.energy is not None:
                weight.null_space = NullSpace(self._basis(name))
        if self.weights:
            self._score_optimizer = torch.optim.Adam([weight.scores for weight in self.weights.values()], fused=True)
        self._first_lr = float(strategy.optimizer.param_groups[0]["lr"])
        self._version = self._weights_version()
        if task.names(Policy.MASKED):
            full = {name: float(used[name].float().mean()) for name in used}
            warn_if_full(strategy, full, "They can only reuse old weights there. Lower `density`, or widen the model.")

    def frozen_count(self, name: str, used: Tensor) -> int:
        """How many of the `used` weights the next task's partition would freeze."""
        count = int(used.sum())
        return count - round(self.shared_fraction * count) if self._may_share(name) else count

    def _may_share(self, name: str) -> bool:
        # In OSN, a weight whose inputs no rule describes has no null space to move in.
        return self.shared_fraction > 0 and (self.energy is None or name in self.state["inputs"])

    def _start(self, strategy: Strategy, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        """The dense weight, the first mask, and the weights that other tasks use."""
        task, memory = strategy.task, strategy.memory
        origin = memory.state["origin"][name]
        if task.policies[name] == Policy.MASKED:
            # The shared weights were trained to work under the last task's mask, and under no random one.
            source = [task.label] if task.returning else memory.tasks[-1:]
            start = memory.mask(source[0], name) if source else None
            return memory.state["shared"].get(name, origin), start, memory.used(name, except_by=task.label)
        if name not in task.parents:
            return origin, None, torch.zeros_like(origin, dtype=torch.bool)
        start, dense = memory.mask(task.parents[name], name), memory.rebuild(name, task.start_change(memory, name))
        return torch.where(start | (dense != 0), dense, origin), start, start & (not task.returning)

    def _importance(self, strategy: Strategy) -> dict[str, Tensor]:
        """Eq. 3, |w| + |∂L/∂w|, averaged over a warm-up that moves nothing."""
        task = strategy.task
        weights = {name: masked.weight for name, masked in self.weights.items() if masked.weight.requires_grad}
        pulls = {name: torch.zeros_like(masked.dense) for name, masked in self.weights.items()}
        buffers, batches = task.slots.snapshot_buffers(), 0
        for x, y in sample_batches(strategy.adapted_dataset, WARM_UP_SAMPLES, strategy.device) if weights else ():
            with strategy.autocast():
                strategy._criterion(strategy.run_model(x, task.label), y).backward()
            for name, weight in weights.items():
                if weight.grad is not None:
                    pulls[name] += weight.grad.to_dense().abs()
            strategy.model.zero_grad()
            batches += 1
        task.slots.assign(buffers)
        return {name: masked.dense.abs() + pulls[name] / max(batches, 1) for name, masked in self.weights.items()}

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        if self.weights and not strategy.task.masks:
            self._learn_masks_until = max(1, int((1 - SETTLE_SHARE) * planned_steps(strategy)))

    def before_forward(self, strategy: Strategy, **kwargs: Any) -> None:
        self._follow_other_writers(strategy)

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if not strategy.task.masks:
            for weight in self.weights.values():
                weight.note_gradient()

    @torch.no_grad()
    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        for weight in self.weights.values():
            weight.hold()
        steps = strategy.clock.train_exp_iterations + 1
        learning = bool(self.weights) and not strategy.task.masks
        if learning and (steps % REMASK_EVERY == 0 or steps >= self._learn_masks_until):
            self._remask(strategy, final=steps >= self._learn_masks_until)
        elif self.energy is not None and steps % REMASK_EVERY == 0:
            self._absorb()

    def after_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        self._version = self._weights_version()

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        self._follow_other_writers(strategy)
        self._absorb()
        self._publish_masks(strategy)
        dense = {name: self.weights[name].dense for name in task.names(Policy.MASKED)}
        memory.state["shared"] = {**memory.state["shared"], **dense}
        task.mask_bytes = memory.store_masks(task.label, task.masks) if task.masks else 0
        self.release()
        if self.energy is not None:
            grams = task_grams(strategy, task.names(Role.LAYER), self.basis_samples)
            for name in list(grams):
                gram = grams.pop(name)  # A wide layer's rows are as large as the factor that replaces them.
                if name in self.state["inputs"]:
                    gram.add(self.state["inputs"][name])
                self.state["inputs"][name] = gram.factor()

    def fullness(self, strategy: Strategy) -> dict[str, float]:
        shared = [name for name in strategy.memory.masked_names() if name in strategy.memory.state["shared"]]
        return {name: float(strategy.memory.used(name).float().mean()) for name in shared}

    def _remask(self, strategy: Strategy, final: bool) -> None:
        assert self._score_optimizer is not None
        for weight in self.weights.values():
            weight.absorb()
            weight.set_score_gradient()
        schedule = float(strategy.optimizer.param_groups[0]["lr"]) / self._first_lr if self._first_lr else 1
        self._score_optimizer.param_groups[0]["lr"] = self.score_lr * schedule
        self._score_optimizer.step()
        for weight in self.weights.values():
            weight.remask(exact=final)
        if final:
            self._publish_masks(strategy)
            self._score_optimizer = None
            for weight in self.weights.values():
                weight.drop_scores()

    def _absorb(self) -> None:
        for weight in self.weights.values():
            weight.absorb()
            weight.keep_mask()

    def _publish_masks(self, strategy: Strategy) -> None:
        strategy.task.masks = {name: weight.mask.bool() for name, weight in self.weights.items()}

    def _follow_other_writers(self, strategy: Strategy) -> None:
        if self._weights_version() != self._version:
            for weight in self.weights.values():
                weight.adopt()

    def _weights_version(self) -> int:
        return sum(weight.weight._version for weight in self.weights.values())

    def _basis(self, name: str) -> Tensor:
        assert self.energy is not None
        gram = InputGram()
        gram.add(self.state["inputs"][name])
        return new_basis(gram, self.energy)
