"""One piece of a method."""

import warnings
from collections.abc import Collection
from typing import Any, ClassVar

from torch import Tensor

from avalanche_ext.errors import NoRoomWarning
from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.store.tasks import Store
from avalanche_ext.training.samples import TaskData


class Part:
    """Override the phases that you need. They run in the order below, and within a phase in the method's order.

    A part gets the parts that it reads in its constructor, and they must come before it.
    """

    # All that outlives a task: dicts and lists of tensors, numbers and text. It is saved under the class's name, and
    # put back if a task fails. Replace its tensors; never write to them.
    state: dict[str, Any]
    # For `summary()`: what the part does to the matrices of these roles.
    roles: ClassVar[Collection[Role]] = ()
    treatment: ClassVar[str] = ""
    # Whether it moves weights that finished tasks read. If no part does, a change of their logits is an error.
    moves_finished_tasks = False

    def choose_data(self, data: TaskData) -> None:
        """Set samples aside, before the data loader is made."""

    def choose_start(self, task: CurrentTask) -> None:
        """Load the weights that the task starts from."""

    def begin(self, task: CurrentTask) -> None:
        """The start is chosen: set up what the steps need."""

    def before_epoch(self, task: CurrentTask) -> None: ...

    def before_step(self, task: CurrentTask) -> None:
        """Before the forward pass. `task.batch` is known."""

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        """A term to add to the loss. Runs in Avalanche's `before_backward`."""
        return None

    def constrain_gradient(self, task: CurrentTask) -> None:
        """Just after the backward pass."""

    def before_update(self, task: CurrentTask) -> None:
        """The gradient is final."""

    def constrain_step(self, task: CurrentTask) -> None:
        """Just after the optimizer's step, without gradients."""

    def after_step(self, task: CurrentTask) -> None: ...

    def after_epoch(self, task: CurrentTask) -> None: ...

    def finish(self, task: CurrentTask) -> None:
        """Put the weights in their final form. It runs again if another plugin then changes them."""

    def encode(self, task: CurrentTask) -> None:
        """Say how tensors are stored. One that no part speaks for is copied exactly."""

    def after_storing(self, task: CurrentTask) -> None:
        """The model holds the task as stored. Update `state`."""

    def release(self) -> None:
        """Drop what the task needed, whether it finished or failed."""

    def forget(self, task: int) -> None:
        """Remove what `state` holds of a task."""

    def fullness(self, store: Store) -> dict[str, float]:
        """By weight, the share that finished tasks have used up."""
        return {}


class RoomWarning:
    """Names each full layer once."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._reported: set[str] = set()

    def check(self, task: int, fullness: dict[str, float]) -> None:
        full = [name for name, share in fullness.items() if share > 0.999]
        if set(full) - self._reported:
            message = f"No room is left in {', '.join(full)} for task {task} and later ones. {self._consequence}"
            warnings.warn(message, NoRoomWarning, stacklevel=2)
        self._reported.update(full)
