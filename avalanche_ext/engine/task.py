"""The task in progress, as a method's parts see it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from avalanche_ext.core.devices import uploaded
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.draft import Draft
from avalanche_ext.engine.host import Batch, Host
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.trial import Passes, Trial
from avalanche_ext.inspection.heads import Heads
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.roles import Plan, Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.serving.fingerprints import form_of, sample_shapes
from avalanche_ext.store.encodings import Encoding, unmasked
from avalanche_ext.store.tasks import Store


class CurrentTask:
    """Gives a part the model's `tensors` by name, the task's `data`, `passes` of its own, and the `draft` of what
    will be stored. It gives no way to the strategy, and the finished tasks are read-only.

    A task's head goes by one name, with `*` for the label.
    """

    def __init__(
        self, host: Host, heads: Heads, plan: Plan, passes: Passes, data: TaskData, draft: Draft, unlabelled: bool
    ) -> None:
        self._host, self._heads, self.passes, self.data, self.draft = host, heads, passes, data, draft
        self.label, self.tensors = passes.task, heads.tensors(passes.task)
        self.returning = self.label in draft.store
        self.unlabelled = unlabelled  # a further experience of a stream without task labels
        self.is_routed = False  # whether the router will have to find this task
        self.key = len(draft.finished.history) if unlabelled else self.label  # what parts file the task under
        self.initial: Values = plan["initial"]  # the tensors before the first task
        self.pretrained, self.call_order = plan["pretrained"], plan["order"]
        held = {id(parameter) for group in host.optimizer.param_groups for parameter in group["params"]}
        self.trained = {name for name, p in self.tensors.parameters.items() if p.requires_grad and id(p) in held}
        self.frozen = self.tensors.parameters.keys() - self.trained
        self._parents: dict[str, int] = {}
        self._roles = {name: Role(role) for name, role in plan["roles"].items() if name in self.tensors}
        for name in self.matrices(Role.LAYER, Role.MATRIX):
            if self.tensors[name].shape != self.initial[name].shape:  # It has grown, so it is kept per task.
                del self._roles[name]

    # The model

    def role(self, name: str) -> Role:
        return self._roles.get(name, Role.OTHER)

    def names(self, *roles: Role) -> list[str]:
        return [name for name in self.tensors if self.role(name) in roles]

    def matrices(self, *roles: Role) -> list[str]:
        """As `names`, without a head's bias."""
        return [name for name in self.names(*roles) if self.tensors[name].dim() > 1]

    def layers(self, with_head: bool = True) -> list[str]:
        """The modules that hold a weight matrix, in the order in which they are called."""
        holders = set(map(owner, self.matrices(Role.LAYER, Role.MATRIX, Role.HEAD, Role.FROZEN)))
        left_out = set() if with_head else set(map(owner, self.names(Role.HEAD)))
        return [layer for layer in self.call_order if layer in holders - left_out]

    def without_head(self, values: Mapping[str, Tensor]) -> Values:
        return {name: value for name, value in values.items() if self.role(name) not in (Role.HEAD, Role.CLASSES)}

    def alike(self, values: Mapping[str, Tensor]) -> Values:
        """Those of `values` that fit the live model, some of whose layers may have been replaced or resized since."""
        return {n: value for n, value in values.items() if n in self.tensors and value.shape == self.tensors[n].shape}

    def trial(self, values: Mapping[str, Tensor] | None = None, of: int | None = None) -> Trial:
        """A copy of the live model, or `of` a finished task, with `values` in place of its own tensors."""
        if of is None:
            return Trial(self._heads.copy(self.label, values or {}), self.passes, self.data)
        return Trial(self.draft.finished.copy(of, values or {}), replace(self.passes, task=of), self.data)

    def fits(self, other: int) -> bool:
        """Whether a finished task's network can take this task's inputs.

        One with layers of other shapes is not even tried: an index past its embedding would end a GPU's process.
        """
        stored = self.store.tasks[other]
        body = [name for name in self.without_head(self.tensors.parameters) if name in stored]
        if any(stored[name].form(self.store)[0] != list(self.tensors[name].shape) for name in body):
            return False
        return self.has_inputs_like(other) or self.trial(of=other).accepts(self.passes.example)

    def has_inputs_like(self, other: int) -> bool:
        outline = self.draft.finished.outlines.get(other)
        return outline is not None and sample_shapes(outline.inputs) == sample_shapes(form_of(self.passes.example[0]))

    # Where training stands

    @property
    def step(self) -> int:
        """How many steps the task has taken before this one."""
        return self._host.position[0]

    @property
    def steps(self) -> int:
        """How many it will take, unless it stops early. Known from the first epoch on."""
        return self._host.length[0]

    @property
    def epoch(self) -> int:
        return self._host.position[1]

    @property
    def epochs(self) -> int:
        return self._host.length[1]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._host.optimizer

    @property
    def rate_share(self) -> float:
        """The learning rate, as a share of the one that the task began with."""
        return self._host.rate_share

    @property
    def batch(self) -> Batch | None:
        """The task's own rows of the step's batch. It is None in a user's own loop, and if all are replayed."""
        return self._host.rows_of(self.label)

    @property
    def outputs(self) -> Nest:
        """The model's outputs for `batch`, after the forward pass."""
        return self._host.outputs_of(self.label)

    def stop(self) -> None:
        self._host.stop()

    # Earlier tasks

    @property
    def store(self) -> Store:
        return self.draft.store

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
        return uploaded(self.store.masks.union(name, except_of=self.label), self.store.device)

    def mask(self, task: int, name: str) -> Tensor:
        return uploaded(self.store.masks.of(task, name), self.store.device)

    # The start

    def start_afresh(self) -> None:
        """Starts from the initial weights. A frozen parameter cannot be learnt again, so it stays as it is."""
        self._parents = dict.fromkeys(self.frozen, self.earlier[-1])
        self.tensors.assign({n: value for n, value in self.without_head(self.initial).items() if n not in self.frozen})

    def inherit(self, parent: int, names: Iterable[str]) -> None:
        """Starts these tensors from a finished task's."""
        stored = self.store.tasks[parent]
        names = [name for name in names if name in stored]
        self.tensors.assign({name: self.store.value(stored[name]) for name in names})
        self._parents.update(dict.fromkeys(names, parent))

    def parent(self, name: str) -> int | None:
        """The task that this tensor started from."""
        return self._parents.get(name)

    def inherited(self, name: str) -> Encoding | None:
        """How the tensor's parent stores it, before any mask."""
        encoding = self.store.tasks[self._parents[name]].get(name) if name in self._parents else None
        return encoding and unmasked(encoding)

    # Storing

    def keep_shared(self, name: str, value: Tensor) -> None:
        """Makes `value` the weight that every task reads."""
        is_live = value.data_ptr() == self.tensors[name].data_ptr()
        self.draft.keep_shared(name, value.detach().clone() if is_live else value.detach())

    def keep_masks(self, masks: Values, fall_back: bool = False) -> int:
        """The task reads these tensors where their masks are set. Elsewhere it reads zero or, with `fall_back`, their
        initial values. Returns the bytes that the masks add.
        """
        return self.draft.keep_masks(masks, fall_back)
