"""Finds out which task each row of a batch belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from avalanche_ext.datasets.experiences import by_task, classes, labels_in_samples
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.inspection.targets import is_id_column


class TaskLabels:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.default = 0  # the task of a batch without labels
        self.forced: int | None = None  # if set, every sample counts as this task's, whatever its label
        self.replayed: list[int] = []  # the classes of earlier tasks' samples that count as the forced task's
        self.have_been_seen = False
        self._are_in_last_column = True
        self._known: tuple[object, list[int]] = (None, [])

    def by_task(self, experience: Any) -> dict[int, Any]:
        return by_task(experience, self._may_be_mixed) if self.forced is None else {self.forced: experience}

    def classes(self, experience: Any) -> list[int]:
        """Those that the head must have to train on this experience."""
        return sorted({*classes(experience), *self.replayed})

    def enter(self, experience: Any, batch_size: int) -> None:
        """The batches that follow come from this experience."""
        self.default = next(iter(self.by_task(experience)))
        self._are_in_last_column = labels_in_samples(experience, self._may_be_mixed) is not None
        self._runner.single_rows_learn = 1 in (batch_size, len(experience.dataset))

    @contextmanager
    def keeping_place(self) -> Iterator[None]:
        """Puts all back afterwards, for an evaluation or a pass of ours in the middle of training."""
        place = self.default, self.forced, self._are_in_last_column, self._runner.single_rows_learn
        try:
            yield
        finally:
            self.default, self.forced, self._are_in_last_column, self._runner.single_rows_learn = place

    def are_in(self, batch: Batch) -> bool:
        return self._are_in_last_column and len(batch) > 2 and is_id_column(batch[-1])

    def of(self, batch: Batch) -> list[int]:
        """The tasks that have rows in the batch."""
        if self.forced is not None:
            return [self.forced]
        if self._known[0] is batch[-1]:
            return self._known[1]
        return sorted(set(batch[-1].tolist())) if self.are_in(batch) else [self.default]

    def remember(self, batch: Batch, tasks: list[int]) -> None:
        """Spares `of` from reading labels on a GPU, which would wait for it."""
        self._known = batch[-1], tasks

    @property
    def _may_be_mixed(self) -> bool:
        return self._runner.call.is_multi_task or self.have_been_seen
