"""How far a task has come. It ends once: a commit and an undo are both final.

open ──> trained ──> ending ──> committed
  └─────────────────> ending ──> undone
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from avalanche_ext.inspection.classes import Classes


class Naming(NamedTuple):
    """What the user calls a task, and its classes."""

    name: str | None = None
    classes: Classes = Classes()


class Stage(Enum):
    OPEN = auto()
    TRAINED = auto()  # Other plugins may still write weights.
    ENDING = auto()  # If this is interrupted, the task can only be undone.
    COMMITTED = auto()
    UNDONE = auto()


_NEXT = {
    Stage.OPEN: (Stage.TRAINED, Stage.ENDING),
    Stage.TRAINED: (Stage.ENDING,),
    Stage.ENDING: (Stage.ENDING, Stage.COMMITTED, Stage.UNDONE),
}


@dataclass(eq=False)
class Attempt:
    """One attempt at a task."""

    label: int
    naming: Naming = Naming()
    head_ids: list[int] = field(default_factory=list)  # the class ids that a growing head needs
    unlabelled: bool = False  # a further experience of a stream without task labels
    is_routed: bool = False  # whether the router will have to find this task
    protects: bool = False  # whether the model knows the data already, which has no targets and trains nothing
    undo_steps: list[Callable[[], object]] = field(default_factory=list)
    stage: Stage = Stage.OPEN
    _thread: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.stage not in _NEXT

    @property
    def awaits_commit(self) -> bool:
        """Only the thread that has trained a task may commit it. Others go on reading the earlier tasks."""
        return self.stage == Stage.TRAINED and self._thread == threading.get_ident()

    def move_to(self, stage: Stage) -> None:
        assert stage in _NEXT.get(self.stage, ()), f"A task cannot go from {self.stage} to {stage}."
        self._thread, self.stage = threading.get_ident(), stage
        if self.has_ended:
            self.undo_steps = []

    def undo(self) -> None:
        self.move_to(Stage.ENDING)
        for step in self.undo_steps:
            step()
        self.move_to(Stage.UNDONE)
