"""The task in progress, as a method's parts see it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from avalanche_ext.core.devices import uploaded
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.attempt import Attempt
from avalanche_ext.engine.draft import Draft
from avalanche_ext.engine.host import Batch, Host
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.trial import Passes, Trial
from avalanche_ext.inspection.classes import Classes, class_id
from avalanche_ext.inspection.heads import Heads
from avalanche_ext.inspection.nests import Nest, logits_of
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
        self, host: Host, heads: Heads, plan: Plan, passes: Passes, data: TaskData, draft: Draft, attempt: Attempt
    ) -> None:
        self._host, self._heads, self.passes, self.data, self.draft = host, heads, passes, data, draft
        self.label, self.tensors = passes.task, heads.tensors(passes.task)
        self.returning = self.label in draft.store
        self.classes, self.unlabelled, self.is_routed = attempt.naming.classes, attempt.unlabelled, attempt.is_routed
        self.protects = attempt.protects  # It comes from `protect`, so its targets are None, and it takes no step.
        self.imitates = False  # From the first step on, whether a loss holds the outputs on the task's earlier data.
        self.known_columns: list[int] = []  # those whose rows in the head were trained on the same label before
        self.key = len(draft.finished.history) if self.unlabelled else self.label  # what parts file the task under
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
        self.never_trained = {id(self.tensors[name]): name for name in self.names(Role.FROZEN)}
        self.thawed: set[str] = set()  # those of them that a loop has begun to train after all

    # The model

    def role(self, name: str) -> Role:
        return self._roles.get(name, Role.OTHER)

    def assign_roles(self, roles: Mapping[str, str]) -> None:
        self._roles |= {name: Role(role) for name, role in roles.items()}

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

    def layer_inputs(self, names: Collection[str], samples: int) -> Iterator[tuple[str, InputGram]]:
        """What each of these weights multiplies, on some of the task's samples. They come one at a time."""
        first = self.layers()[:1]
        return self.trial().grams(names, samples, raw=[name for name in names if owner(name) in first])

    def gradients(self, names: Collection[str], samples: int) -> Values:
        """Of the mean loss on some of the task's samples, in evaluation mode. The live model is not touched."""
        found = self.trial().gradients(names, samples)
        return {name: self.passes.mean_over_processes(gradient) for name, gradient in found.items()}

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

    def classes_of(self, task: int) -> Classes:
        return self.draft.finished.outlines[task].classes

    def logits_from(self, task: int, logits: Tensor) -> Tensor:
        """A finished task's logits, in this task's columns."""
        own, theirs = self.classes, self.classes_of(task)
        return logits if own.are_aligned_with(theirs) else own.logits_from(theirs, logits, self._width)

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

    def start_from_initial_head(self, own: Classes, is_untrained: bool) -> None:
        """`own` are the classes that the model names. Where it names none, text can only mean its sorted order."""
        head = {name: self.initial[name] for name in self.names(Role.HEAD)}
        has_labels_to_match = own.labels or any(class_id(label) is not None for label in self.classes.labels)
        if not (is_untrained and has_labels_to_match):
            self.tensors.assign(head)
        if self.classes.labels and has_labels_to_match:
            values, known = self._by_label(head, own)
            self.tensors.assign(values)
            self.known_columns = known if own.labels else []

    def inherit(self, parent: int, names: Iterable[str]) -> None:
        """Starts these tensors from a finished task's. A head's rows follow their labels."""
        stored = self.store.tasks[parent]
        theirs = {name: self.store.value(stored[name]) for name in names if name in stored}
        values, known = self._by_label(theirs, self.classes_of(parent))
        self.tensors.assign(values)
        self.known_columns = known or self.known_columns
        self._parents.update({name: parent for name in values if values[name] is theirs[name]})

    def as_inherited(self, parent: int, names: Iterable[str]) -> Values:
        """What `inherit` would make of these tensors."""
        theirs = self.store.values(parent)
        return self._by_label({name: theirs[name] for name in names if name in theirs}, self.classes_of(parent))[0]

    def _by_label(self, values: Values, source: Classes) -> tuple[Values, list[int]]:
        """`values` with each class's row in this task's column, and those columns. Other rows stay as they are."""
        is_aligned, heads = self.classes.are_aligned_with(source), self.names(Role.HEAD)
        if not heads or (is_aligned and not self.classes.labels):
            return values, []
        later = self.call_order[self.call_order.index(layer) :] if (layer := owner(heads[0])) in self.call_order else []
        moved, known = dict(values), list[int]()
        for name in values.keys() & self.tensors.keys():
            live, value = self.tensors[name].detach(), values[name]
            has_row_per_class = live.shape[:1] == (self._width,) and live.shape[1:] == value.shape[1:]
            if has_row_per_class and (name in heads or owner(name) in later[1:]):
                known, theirs = self.classes.shared_with(source, len(live), len(value))
                if not is_aligned:
                    moved[name] = live.clone()
                    moved[name][known] = value[theirs]
            elif name in heads and not is_aligned:
                del moved[name]
        return moved, known

    @cached_property
    def _width(self) -> int:
        """How many logits the task has."""
        with private_randomness(self.store.device):
            return logits_of(self.trial().run(self.passes.example)).shape[-1]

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

    def keep_on_grid(self, name: str, value: Tensor, step: float) -> None:
        """Stores a tensor whose entries are small multiples of `step`, in a few bits each, and once for all the tasks
        that have the same.
        """
        self.draft.keep_on_grid(name, value, step)

    def keep_masks(self, masks: Values, fall_back: bool = False) -> int:
        """The task reads these tensors where their masks are set. Elsewhere it reads zero or, with `fall_back`, their
        initial values. Returns the bytes that the masks add.
        """
        return self.draft.keep_masks(masks, fall_back)
