"""What all our strategies share: tasks that are kept apart, and that survive a failure."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_ext.compat.experiences import by_task, classes, task_labels
from avalanche_ext.compat.export import standalone
from avalanche_ext.compat.heads import merge
from avalanche_ext.compat.loop import Loop
from avalanche_ext.compat.optimizers import ParameterGroups
from avalanche_ext.core.capture import Forward
from avalanche_ext.core.memory import TaskMemory
from avalanche_ext.core.plan import Plan, Policy, Role
from avalanche_ext.core.slots import Values
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.errors import InputError
from avalanche_ext.plugins.base import MethodPlugin, Task
from avalanche_ext.plugins.dead_network import WarnIfDead
from avalanche_ext.plugins.lifecycle import BeginTask, StoreTask
from avalanche_ext.strategies import state


class ContinualStrategy(Loop, SupervisedTemplate):
    """Takes all of SupervisedTemplate's arguments, and:

    :param seed: fixes batch order, dropout and new heads. By default it is drawn from torch's global generator.
    :param pretrained: whether the model's initial weights must be kept. By default this is read from their spectra.
    :param allow_revisit: train task 0 further when it returns before any other label was seen.
    """

    policies: ClassVar[Mapping[Role, Policy]] = {}
    works_without_labels: ClassVar[bool] = False

    def __init__(
        self,
        *,
        method: Sequence[MethodPlugin],
        after_storing: Sequence[MethodPlugin] = (),
        seed: int | None = None,
        pretrained: bool | None = None,
        allow_revisit: bool = False,
        plugins: Sequence[Any] | None = None,
        eval_mb_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.method_plugins = [BeginTask(), *method, WarnIfDead(), StoreTask(), *after_storing]
        all_plugins = [*self.method_plugins, _FinishTask(), *(plugins or ())]
        super().__init__(seed=seed, plugins=all_plugins, eval_mb_size=eval_mb_size, **kwargs)
        self.model.to(self.device)
        self.pretrained, self.allow_revisit = pretrained, allow_revisit
        self.memory = TaskMemory()
        self.plan = Plan(roles={}, order=[], pretrained=False)
        self.history: list[state.Lesson] = []
        self.task: Task | None = None
        self.reported_full: set[str] = set()
        self._groups = ParameterGroups(self.model, self.optimizer, self.heads.common_name)
        self._rollback: state.Rollback | None = None
        self._shown: int | None = None

    def predict(self, x: Tensor, task: int) -> Tensor:
        """The logits of a finished task, on the strategy's device. No side effects."""
        with self.showing(task, self._finished_view(task)) as forward:
            return forward(x.to(self.device))

    def export(self, task: int) -> nn.Module:
        """A finished task as a plain module in evaluation mode, which needs neither this package nor Avalanche."""
        values = self._finished_view(task)
        lesson = next(lesson for lesson in self.history if lesson["task"] == task)
        example = torch.zeros(2, *lesson["input_shape"], dtype=getattr(torch, lesson["input_type"]), device=self.device)
        with self.showing(task, values):
            return standalone(self.model, int(task), example)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that prediction and further training need. Being killed leaves the old file or the new."""
        state.save(self, Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take on a saved state, in place. A file that is refused leaves the strategy as it was."""
        state.load(self, Path(path))

    def inference_bytes(self) -> int:
        """All that must be stored to predict on every task, as really encoded."""
        return self.memory.inference_bytes()

    def training_bytes(self) -> int:
        """All that learning one more task needs: also the initial weights, bases and kept samples."""
        return stored_bytes([self.memory.state, [plugin.state for plugin in self.method_plugins]])

    def fullness(self) -> dict[str, float]:
        """For each weight that tasks share, the part that finished tasks have used up."""
        return {name: share for plugin in self.method_plugins for name, share in plugin.fullness(self).items()}

    def summary(self) -> str:
        """A table of each parameter's and buffer's policy, and of how full each layer is."""
        if not self.memory.tasks:
            raise InputError("The model is examined on the first task's data. Call summary() after train().")
        fullness, rows = self.fullness(), [("tensor", "shape", "role", "policy", "full")]
        for name, tensor in self.heads.slots(self.memory.tasks[-1]).items():
            full = f"{fullness[name]:.0%}" if name in fullness else ""
            rows.append((name, "x".join(map(str, tensor.shape)), *self.role_and_policy(name), full))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        kind = "pretrained" if self.memory.state["pretrained"] else "random"
        return "\n".join([*lines, f"Tasks: {len(self.memory.tasks)}. The initial weights are taken as {kind}."])

    def role_and_policy(self, name: str) -> tuple[Role, Policy]:
        role = Role(self.plan["roles"].get(name, Role.OTHER))
        is_head_vector = role == Role.HEAD and self.memory.state["origin"][name].dim() < 2
        return role, Policy.PER_TASK if is_head_vector else self.policies.get(role, Policy.PER_TASK)

    def task_name(self) -> int:
        """The task in progress: its label or, in a stream without labels, its position."""
        assert self.task is not None
        return len(self.history) if self.task.continues else self.task.label

    @contextmanager
    def showing(self, task: int, values: Values) -> Iterator[Forward]:
        """Run the model on `values` with `task`'s head, in evaluation mode, and leave it as it was."""
        with self.heads.only(int(task)) as slots, slots.showing(values):
            yield lambda x: self.run_model(x, int(task))

    def _finished_view(self, task: int) -> Values:
        if int(task) not in self.memory:
            raise InputError(f"Task {task} has not been learnt. Finished tasks: {sorted(self.memory.tasks) or 'none'}.")
        return self.memory.view(int(task))

    def _view(self, task: int) -> Values:
        """The task in progress, and one not learnt yet, read the live weights."""
        is_live = task not in self.memory or (self.task is not None and self.task.label == task)
        return {} if is_live else self.memory.view(task)

    def logits(self, x: Tensor, task: int) -> Tensor:
        if task == self._shown:
            return self.run_model(x, task)
        if self.is_training and self.task is not None and task == self.task.label:
            if self.task.passenger is None:
                return self.run_model(x, task)
            both = self.run_model(torch.cat([x, self.task.passenger]), task)
            own, self.task.passenger_logits = both.split([len(x), len(self.task.passenger)])
            return own
        if self.is_training and task not in self.memory:
            raise InputError(f"A training batch holds task {task}, which is neither in progress nor finished.")
        with self.showing(task, self._view(task)) as forward:
            logits = forward(x)
        # A replayed sample reads its own task's weights and trains nothing.
        return logits.requires_grad_(self.is_training)

    def mixed_logits(self, tasks: list[int]) -> Tensor:
        rows = [(self.mb_task_id == task).nonzero().flatten() for task in tasks]
        return merge([self.logits(self.mb_x[own], task) for own, task in zip(rows, tasks, strict=True)], rows)

    def _eval_exp(self, **kwargs: Any) -> None:
        labels = task_labels(self.experience)
        with ExitStack() as stack:
            if len(labels) == 1:
                stack.enter_context(self.showing(labels[0], self._view(labels[0])))
                stack.callback(setattr, self, "_shown", None)
                self._shown = labels[0]
            super()._eval_exp(**kwargs)

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        try:
            return super().train(experiences, eval_streams, **kwargs)
        except BaseException:
            rollback = self._rollback
            self.end_task()
            if rollback is not None:
                rollback.apply(self)
            self._train_cleanup()
            self.is_training = False
            raise

    def _experiences_to_train(self, experiences: list[Any]) -> Iterator[Any]:
        """Tasks that arrive together are learnt in turn. Finished ones among new ones count as replay."""
        for experience in experiences:
            parts = by_task(experience)
            yield from [part for label, part in parts.items() if label not in self.memory] or parts.values()

    def _before_training_exp(self, **kwargs: Any) -> None:
        (label,) = task_labels(self.experience)
        continues = label == 0 and self.memory.tasks == [0] and not self.allow_revisit
        if continues and not self.works_without_labels:
            raise InputError(
                f"{type(self).__name__} needs task labels, but this is a second experience with label 0. Build the "
                "benchmark with return_task_id=True, or pass allow_revisit=True to train task 0 further."
            )
        self._rollback = state.Rollback(self, label)
        self.task = Task(label, label in self.memory, continues, self.heads.slots(label))
        super()._before_training_exp(**kwargs)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        assert self.task is not None
        self.model_adaptation()
        self.task.slots = self.heads.slots(self.task.label)
        self.task.trained = self._groups.install(self.optimizer, self.task.slots.parameters)

    def finish_task(self) -> None:
        assert self.task is not None
        example = self.adapted_dataset.collate_fn([self.adapted_dataset[0]])[0]
        lesson = state.Lesson(
            task=self.task.label,
            classes=classes(self.experience) if self.heads.grows else [],
            input_shape=list(example.shape[1:]),
            input_type=str(example.dtype).removeprefix("torch."),
        )
        self.history.append(lesson)
        self.end_task()

    def end_task(self) -> None:
        self._rollback = None
        for plugin in self.method_plugins:
            plugin.release()
        self.task = None
        self.model.zero_grad()
        self.optimizer.state.clear()


class _FinishTask(MethodPlugin):
    """From here on the task is finished: users' plugins may save it, and their errors no longer undo it."""

    def after_training_exp(self, strategy: ContinualStrategy, **kwargs: Any) -> None:
        strategy.finish_task()
