"""A method is a list of parts. This file says what a part is, and runs such a list phase by phase."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from avalanche_ext.compat.pickling import PickledByPublicName
from avalanche_ext.core.tree import map_leaves
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import InputError, NoRoomWarning
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.roles import Role
from avalanche_ext.store.tasks import Store

States = dict[str, dict[str, Any]]  # by part
_Kind = TypeVar("_Kind", bound="Part")


class Part(PickledByPublicName):
    """Override the phases that you need. They run in the order below, and within a phase in the method's order.

    A part gets the parts that it reads in its constructor, and they must come before it.
    """

    # All that outlives a task: dicts and lists of tensors, numbers and text. It is put back if a task fails. Replace
    # its tensors; never write to them. Files hold it under the class's name, so a part with state cannot be renamed.
    state: dict[str, Any]
    # For `summary()`: what the part does to the matrices of these roles.
    roles: ClassVar[Collection[Role]] = ()
    treatment: ClassVar[str] = ""
    # Whether it looks these matrices up anew in each phase, so that one may join them in the middle of the first task.
    takes_thawed_tensors = False
    # Whether it moves weights that finished tasks read. If no part does, a change of their logits is an error.
    moves_finished_tasks = False
    # Whether the task may end on the weights of an earlier epoch. They would not fit a mask that has changed since.
    can_rewind = True

    def choose_data(self, data: TaskData) -> None:
        """Set samples aside, before the data loader is made."""

    def choose_start(self, task: CurrentTask) -> None:
        """Load the weights that the task starts from."""

    def begin(self, task: CurrentTask) -> None:
        """The start is chosen. Set up what the steps need."""

    def before_epoch(self, task: CurrentTask) -> None: ...

    def before_step(self, task: CurrentTask) -> None:
        """Runs before the forward pass. `task.batch` is known."""

    def around_forward(self, task: CurrentTask, forward: Callable[[Batch], Nest], batch: Batch) -> Nest:
        """Wrap the step's own forward pass."""
        return forward(batch)

    def before_backward(self, task: CurrentTask) -> None:
        """Set up the projection that this step's gradient goes through."""

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        """Return a term to add to the loss."""
        return None

    def constrain_gradient(self, task: CurrentTask) -> None:
        """Runs just after the backward pass."""

    def before_update(self, task: CurrentTask) -> None:
        """The gradient is final."""

    def constrain_step(self, task: CurrentTask) -> None:
        """Runs just after the optimizer's step, without gradients."""

    def after_step(self, task: CurrentTask) -> None: ...

    def after_epoch(self, task: CurrentTask) -> None: ...

    def finish(self, task: CurrentTask) -> None:
        """Put the weights in their final form. It runs again if another plugin then changes them."""

    def encode(self, task: CurrentTask) -> None:
        """Say how tensors are stored. A tensor that no part mentions is copied exactly."""

    def after_storing(self, task: CurrentTask) -> None:
        """The model now holds the task as it is stored. Update `state`."""

    def release(self) -> None:
        """Drop what the task needed, whether it finished or failed. It also runs once before the first task."""

    def forget(self, task: int) -> None:
        """Remove what `state` holds of a task."""

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        """A user's own loop shows a part its steps, but no batches and no epochs. If the part cannot do its work there,
        this says what is lost.
        """
        phases = ("choose_data", "before_epoch", "before_step", "around_forward", "shape_loss", "after_epoch")
        is_affected = any(getattr(type(self), phase) is not getattr(Part, phase) for phase in phases)
        return type(self).__name__ if is_affected else None

    def fullness(self, store: Store) -> dict[str, float]:
        """By weight, the share that finished tasks have used up."""
        return {}


class PartList:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts: dict[str, Part] = {}
        for part in parts:
            name = type(part).__name__
            if not isinstance(part, Part):
                raise InputError(f"{part!r} is no Part. Avalanche's plugins go in `plugins`.")
            _require_known_phases(type(part))
            if name in self._parts:
                raise InputError(f"The method has a {name} already. Set that one through the method's arguments.")
            for needed in vars(part).values():
                if isinstance(needed, Part) and not any(needed is earlier for earlier in self):
                    raise InputError(f"{name} reads a {type(needed).__name__}, which must come before it in the list.")
            self._parts[name] = part
            vars(part).setdefault("state", {})
            part.release()
        self.blank_states = self.states()
        self._phases: dict[str, list[Callable[..., Any]]] = {}

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts.values())

    def find(self, kind: type[_Kind]) -> _Kind:
        return next(part for part in self if isinstance(part, kind))

    def acting_in(self, phase: Callable[..., Any]) -> list[Callable[..., Any]]:
        """The parts' own versions of a method of `Part`. Parts that do not override it cost a step nothing."""
        name = phase.__name__
        if name not in self._phases:
            self._phases[name] = [getattr(part, name) for part in self if getattr(type(part), name) is not phase]
        return self._phases[name]

    def run(self, phase: Callable[..., Any], *arguments: object) -> None:
        for act in self.acting_in(phase):
            act(*arguments)

    def states(self) -> States:
        """A snapshot, which shares the tensors."""
        return {name: map_leaves(part.state) for name, part in self._parts.items() if part.state}

    def restore(self, states: States) -> None:
        """A part that `states` lacks starts blank."""
        for name, part in self._parts.items():
            part.state = map_leaves(states.get(name, self.blank_states.get(name, {})))


def _require_known_phases(kind: type[Part]) -> None:
    """A misspelt phase would never run, and nothing would show that."""
    unused = [name for name, own in vars(Part).items() if callable(own) and getattr(kind, name) is own]
    for name in (name for name in dir(kind) if callable(getattr(kind, name)) and not hasattr(Part, name)):
        if name[0] != "_" and (meant := get_close_matches(name, unused, n=1, cutoff=0.9)):
            raise InputError(f"{kind.__name__}.{name} is no phase, and would never run. Did you mean {meant[0]}?")


class RoomWarning:
    """Warns once of each layer that earlier tasks have filled."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._reported: set[str] = set()

    def check(self, task: int, fullness: dict[str, float]) -> None:
        full = [name for name, share in fullness.items() if share > 0.999]
        if set(full) - self._reported:
            message = f"No room is left in {', '.join(full)} for task {task} and later ones. {self._consequence}"
            warnings.warn(message, NoRoomWarning, stacklevel=2)
        self._reported.update(full)
