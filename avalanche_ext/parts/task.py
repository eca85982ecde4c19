"""The task in progress, as a method's parts see it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.nests import Nest, take_rows
from avalanche_ext.inspection.roles import Plan, Role
from avalanche_ext.inspection.tensors import copy_of, owner
from avalanche_ext.parts.trial import Trial
from avalanche_ext.serving.finished import FinishedTasks
from avalanche_ext.store.encodings import Anchor, Anchored, Encoding, Exact, Masked, Rounded, Shared, Sum, unmasked
from avalanche_ext.store.tasks import Encodings, Store
from avalanche_ext.training.caller import Caller
from avalanche_ext.training.host import Batch
from avalanche_ext.training.samples import TaskData


class CurrentTask:
    """`tensors` are the live model's, by name. A task's head goes by one name, with `*` for the label."""

    def __init__(
        self, caller: Caller, data: TaskData, plan: Plan, finished: FinishedTasks, trained: set[str], unlabelled: bool
    ) -> None:
        self.label, self.caller, self.data, self.plan, self.finished = caller.task, caller, data, plan, finished
        self.tensors, self.trained = caller.runner.heads.tensors(self.label), trained
        self.returning = self.label in finished
        self.unlabelled = unlabelled  # a further experience of a stream without labels
        self.key = len(finished.history) if unlabelled else self.label  # what parts file it under
        self.parents: dict[str, int] = {}  # by tensor, the task that it starts from
        self._strategy = caller.strategy
        self._roles = {name: Role(role) for name, role in plan["roles"].items() if name in self.tensors}
        for name in self.matrices(Role.LAYER, Role.MATRIX):
            if self.tensors[name].shape != self.initial[name].shape:  # It has grown, so it is kept per task.
                del self._roles[name]
        self._encodings: Encodings = {}
        self._shared, self._masks = dict(self.store.shared), self.store.masks
        self._masked: dict[str, Exact | None] = {}
        self._anchors: dict[str, Anchor] = {}

    # The model

    def role(self, name: str) -> Role:
        return self._roles.get(name, Role.OTHER)

    def names(self, *roles: Role) -> list[str]:
        return [name for name in self.tensors if self.role(name) in roles]

    def matrices(self, *roles: Role) -> list[str]:
        """As `names`, without a head's bias."""
        return [name for name in self.names(*roles) if self.tensors[name].dim() > 1]

    def layers(self) -> list[str]:
        """The modules that hold a weight matrix, in the order they are called."""
        holders = set(map(owner, self.matrices(Role.LAYER, Role.MATRIX, Role.HEAD, Role.FROZEN)))
        return [layer for layer in self.plan["order"] if layer in holders]

    def body(self, values: Values) -> Values:
        """`values` without the head, whose size differs between tasks."""
        return {name: value for name, value in values.items() if self.role(name) not in (Role.HEAD, Role.CLASSES)}

    @property
    def initial(self) -> Values:
        """The tensors before the first task."""
        return self.plan["initial"]

    @property
    def frozen(self) -> set[str]:
        return self.tensors.parameters.keys() - self.trained

    def trial(self, values: Mapping[str, Tensor] | None = None, of: int | None = None) -> Trial:
        """A copy of the model, or `of` a finished task, with `values` in place of its own."""
        runner, label = self.caller.runner, self.label if of is None else of
        copy = runner.heads.copy(label, values or {}) if of is None else self.finished.copy(of, values or {})
        return Trial(copy, Caller(self._strategy, runner, label, self.caller.example), self.data)

    # Progress

    @property
    def step(self) -> int:
        """How many steps the task has taken before this one."""
        return self._strategy.clock.train_exp_iterations

    @cached_property
    def steps(self) -> int:
        """How many it will take, unless it stops early. Known from the first epoch on."""
        return len(self._strategy.dataloader) * self.epochs

    @property
    def epoch(self) -> int:
        return self._strategy.clock.train_exp_epochs

    @property
    def epochs(self) -> int:
        return self._strategy.train_epochs

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._strategy.optimizer

    @property
    def batch(self) -> Batch | None:
        """The task's own rows of the step's batch. None if all are replayed from other tasks."""
        batch = self._strategy.mbatch
        tasks = self.caller.runner.tasks_of(batch)
        if self.label not in tasks:
            return None
        return batch if len(tasks) == 1 else take_rows(batch, batch[-1] == self.label)

    @property
    def outputs(self) -> Nest:
        """The model's on `batch`, after the forward pass."""
        batch, outputs = self._strategy.mbatch, self._strategy.mb_output
        return outputs if len(self.caller.runner.tasks_of(batch)) == 1 else take_rows(outputs, batch[-1] == self.label)

    def stop(self) -> None:
        self._strategy.stop_training()

    # Earlier tasks

    @property
    def store(self) -> Store:
        return self.finished.store

    @property
    def earlier(self) -> list[int]:
        """The finished tasks, the latest last. A returning task is among them."""
        return self.store.labels

    def shared(self, name: str) -> Tensor:
        """The weight that all tasks read, before any mask."""
        return self.store.shared.get(name, self.initial[name])

    def used(self, name: str) -> Tensor:
        """Where any other task's mask is set."""
        if name not in self.store.masks.shapes:
            return torch.zeros_like(self.tensors[name], dtype=torch.bool)
        return self.store.masks.union(name, except_of=self.label).to(self.store.device)

    def mask(self, task: int, name: str) -> Tensor:
        return self.store.masks.of(task, name).to(self.store.device)

    def inherit(self, parent: int, names: Iterable[str]) -> None:
        """Start these tensors from a finished task's."""
        stored = self.store.tasks[parent]
        names = [name for name in names if name in stored]
        self.tensors.assign({name: self.store.value(stored[name]) for name in names})
        self.parents.update(dict.fromkeys(names, parent))

    def inherited(self, name: str) -> Encoding | None:
        """How the tensor's parent stores it, before any mask."""
        encoding = self.store.tasks[self.parents[name]].get(name) if name in self.parents else None
        return encoding and unmasked(encoding)

    # Storing

    def keep(self, name: str, encoding: Encoding) -> None:
        self._encodings[name] = encoding

    def keep_shared(self, name: str, value: Tensor, plus: Rounded | Exact | None = None) -> None:
        """Make `value` the weight that every task reads. This task adds `plus` to it."""
        self._shared[name] = value.detach()
        self._encodings[name] = Shared(name) if plus is None else Sum(plus, Shared(name))
        if self._shared[name].data_ptr() == self.tensors[name].data_ptr():
            self._shared[name] = self._shared[name].clone()

    def keep_masks(self, masks: Values, fall_back: bool = False) -> int:
        """The task reads these tensors where their masks are set, and elsewhere zero or, with `fall_back`, their
        initial values. Returns the bytes that the masks add.
        """
        self._masks = self.store.masks.with_task(self.label, masks)
        self._masked = {name: Exact(self.initial[name]) if fall_back else None for name in masks}
        return self._masks.nbytes() - self.store.masks.nbytes()

    def keep_anchor(self, name: str, anchor: Anchor) -> None:
        """Whatever later tasks do to this tensor, the task reads the same outputs along the anchor's directions."""
        self._anchors[name] = anchor

    def revise(self, task: int, encodings: Encodings) -> None:
        """Replace some of an earlier task's tensors."""
        fingerprints = {other: kept for other, kept in self.finished.fingerprints.items() if other != task}
        self.finished = replace(self.finished, store=self.store.revised(task, encodings), fingerprints=fingerprints)

    def encoded(self) -> Store:
        """The store with this task in it."""
        tensors = self.caller.runner.heads.tensors(self.label)  # A forward pass may have registered a buffer.
        encodings = {name: self._encodings.get(name) or self._exact(name, tensors[name]) for name in tensors}
        encodings |= {name: Masked(encodings[name], base, self.label, name) for name, base in self._masked.items()}
        encodings |= {name: Anchored(encodings[name], *anchor) for name, anchor in self._anchors.items()}
        return self.store.with_task(self.label, encodings, dict(self._shared), self._masks)

    def _exact(self, name: str, value: Tensor) -> Exact:
        """A tensor that equals the initial one or the previous task's is not stored again."""
        previous = self.store.tasks[self.earlier[-1]].get(name) if self.earlier else None
        for known in (self.initial.get(name), previous.value if isinstance(previous, Exact) else None):
            if known is not None and known.dtype == value.dtype and torch.equal(known, value):
                return previous if isinstance(previous, Exact) and previous.value is known else Exact(known)
        return Exact(copy_of(value))
