"""A host for a training loop that the user wrote, or for Hugging Face's Trainer.

We never see that loop. Torch tells us of every optimizer's step, and all of a step's phases run around it.
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.optimizers import ParameterGroups
from avalanche_ext.engine.part import Part
from avalanche_ext.errors import InputError
from avalanche_ext.hosts.adapter import AvalancheHost
from avalanche_ext.inspection.nests import logits_of

COMPARED_SAMPLES = 64
MAX_LOSS_FROM_STORING = 0.25  # as a share of the logits' deviation
# What Accelerate leaves on a model. A task's copy of such a `forward` would run the live model.
_WRAPPED = ("forward", "_original_forward", "_is_accelerate_prepared")


class OwnLoopHost(AvalancheHost):
    """The methods' own passes still go through the strategy. Only the steps are the user's."""

    def __init__(self, strategy: Any, engine: Engine, steps: int | None) -> None:
        super().__init__(strategy, engine.runner, strategy._task_labels)
        self._engine, self._steps, self._steps_taken = engine, steps, 0
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._leader: Optimizer | None = None  # the first to move in this step
        self._stepping: Optimizer | None = None  # while the parts update or constrain its weights
        self._moved: set[int] = set()  # the parameters that have moved in it
        self._names_before = {id(p): engine.heads.rename(n) for n, p in engine.heads.model.named_parameters()}
        self._held = list(engine.heads.model.parameters())  # so that no other tensor gets one of their ids

    @property
    def optimizer(self) -> Any:
        """Until the user's has taken a step, the strategy's groups stand in. Its type would mislead the parts."""
        own = self.strategy.optimizer
        return self._stepping or self._leader or SimpleNamespace(param_groups=own.param_groups, state=own.state)

    @property
    def position(self) -> tuple[int, int]:
        return self._steps_taken, 0

    @property
    def length(self) -> tuple[int, int]:
        if self._steps is None:
            self._steps = sys.maxsize
            warnings.warn(
                "This method prepares for storing in a task's last steps, and is less accurate without. Tell "
                "`learning` how many optimizer steps your loop takes, as steps=…",
                stacklevel=2,
            )
        return self._steps, 1

    @property
    def rate_share(self) -> float:
        group = (self._leader or self.optimizer).param_groups[0]
        first = float(group.get("initial_lr", 0))  # Torch's schedulers note it.
        return float(group["lr"]) / first if first else 1

    def rows_of(self, task: int) -> None:
        return None

    def validation_data(self, task: int | None) -> None:
        return None

    @contextmanager
    def following_steps(self) -> Iterator[None]:
        model = self._engine.heads.model
        unwrapped = {key: vars(model)[key] for key in _WRAPPED if key in vars(model)}
        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            try:
                yield
            finally:
                self._steps_taken += bool(self._moved)
                for key in _WRAPPED:
                    vars(model).pop(key, None)
                vars(model).update(unwrapped)
                model.train()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._trains_our_model(optimizer):
            return
        engine, held = self._engine, {id(p) for group in optimizer.param_groups for p in group["params"]}
        if torch._C._current_graph_task_id() != -1 and engine.parts.acting_in(Part.constrain_step):
            raise InputError(
                "An optimizer steps inside the backward pass, where this method cannot change the weights. Call step() "
                "after backward(), or use ONE."
            )
        # Optimizers may share a step, or take over from one another. So a step ends when a weight moves again.
        if self._moved & held:
            self._steps_taken, self._moved = self._steps_taken + 1, set()
        self._leader, self._moved = self._leader if self._moved else optimizer, self._moved | held
        with torch.autocast(engine.runner.device.type, enabled=False), torch.enable_grad():
            engine.run(Part.before_step)
            for term in engine.before_backward(optimizer):
                if term.requires_grad:  # A fused optimizer gets its gradients still multiplied by the loss scale.
                    (
                        term * (1 if (scale := getattr(optimizer, "grad_scale", None)) is None else scale)
                    ).sum().backward()
            engine.run(Part.constrain_gradient)
            self._stepping = optimizer
            engine.run(Part.before_update)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._optimizers:
            with torch.autocast(self._engine.runner.device.type, enabled=False), torch.no_grad():
                self._engine.run(Part.constrain_step)
                self._stepping = None
                self._engine.run(Part.after_step)

    def _trains_our_model(self, optimizer: Optimizer) -> bool:
        """The hooks hear of every optimizer in the process, also of the one for a mask's scores."""
        if optimizer in self._optimizers:
            return True
        assert self._engine.task is not None
        live, device = self._engine.task.tensors.parameters, self._engine.runner.device
        held = {id(p): (index, p) for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        live_ids = set(map(id, live.values()))
        if not held.keys() & (live_ids | self._names_before.keys()):
            return False
        if moved := [p.device for p in live.values() if p.device.type != device.type]:
            raise InputError(
                f"Your loop trains on {moved[0]}, and the strategy on {device}. Give it the same `device`."
            )
        if not held.keys() & (live_ids - self._names_before.keys()) and live_ids - self._names_before.keys():
            # It was built before this task's head was, so it gets that head in place of the old one.
            groups = {name: held[key][0] if key in held else None for key, name in self._names_before.items()}
            ParameterGroups(groups, self._held).install(optimizer, live)
        self._optimizers.add(optimizer)
        return True


@contextmanager
def learning(strategy: Any, experience: Any, steps: int | None, validation: Sequence[Any] = ()) -> Iterator[None]:
    method, engine = strategy.method, strategy.method._attach(strategy)
    method._between_tasks(strategy, "learn another task")
    host = OwnLoopHost(strategy, engine, steps)
    try:
        with (
            method._ending_on_error(),
            private_randomness(strategy.device, strategy.seed, "experience", strategy.clock.train_exp_counter),
        ):
            strategy.experience, strategy.is_training, strategy._eval_streams = experience, True, [validation]
            strategy.model.train()
            method.before_train_dataset_adaptation(strategy)
            strategy.train_dataset_adaptation()
            if not (protects := vars(experience).get("protects")):
                strategy.model_adaptation()
            engine.host = host
            engine.begin(method.pretrained)
            if not protects:
                _warn_of_missing_parts(engine)
            start = engine.weight_norms()
        try:
            with host.following_steps():
                yield
        except BaseException:
            with method._ending_on_error():
                raise
        with method._ending_on_error(), private_randomness(strategy.device, strategy.seed, "storing"):
            _store(strategy, engine, was_loaded=host.position[0] == 0 and engine.weight_norms() != start)
    finally:
        engine.host, strategy.is_training = method._host, False
        strategy._train_cleanup()


def _warn_of_missing_parts(engine: Engine) -> None:
    assert engine.task is not None
    if missing := [text for part in engine.parts if (text := part.needs_our_loop(engine.task))]:
        warnings.warn(
            f"Your own loop shows the method no batches, so this task goes without {'; '.join(missing)}. To have "
            "that, train it with learn(). Earlier tasks are protected either way.",
            stacklevel=5,
        )


def _store(strategy: Any, engine: Engine, was_loaded: bool) -> None:
    """Weights that were loaded had no steps in which to get used to a mask, a projection or rounding."""
    task = engine.task
    assert task is not None
    batch = task.data.sample(COMPARED_SAMPLES) if was_loaded else None
    loaded = logits_of(task.trial().outputs(batch)) if batch else None
    strategy.method._end_training(may_be_loaded=was_loaded or task.protects)
    strategy.clock.after_training_exp(strategy)
    strategy.method.after_training_exp(strategy)
    if batch and loaded is not None:
        change = (logits_of(task.trial().outputs(batch)) - loaded).square().mean().sqrt() / loaded.std()
        if change > MAX_LOSS_FROM_STORING:
            warnings.warn(
                f"Storing has changed the loaded weights' logits by {change:.0%} of their spread. Use STILPlus with a "
                "larger `task_bytes`, or ONE, or train for a few steps after loading.",
                stacklevel=5,
            )
