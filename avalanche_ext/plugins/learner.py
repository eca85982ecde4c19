"""Takes one task after another from data to stored bytes, and undoes one that fails."""

import threading
import warnings
from typing import Any, NamedTuple

import torch

from avalanche_ext.compat.overrides import original
from avalanche_ext.compat.pickling import pickle_by_name
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.attributes import plain_attributes
from avalanche_ext.inspection.roles import Plan
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.plugins import beginning, ending
from avalanche_ext.plugins.part_list import PartList
from avalanche_ext.plugins.progress import ModelBackup, Progress, unused_head
from avalanche_ext.serving.finished import FinishedTasks, Visit
from avalanche_ext.store.tasks import Store
from avalanche_ext.training.caller import Caller
from avalanche_ext.training.experiences import classes
from avalanche_ext.training.host import Host
from avalanche_ext.training.loaders import BatchLoader
from avalanche_ext.training.loop import Loop
from avalanche_ext.training.optimizers import ParameterGroups
from avalanche_ext.training.ranks import Ranks
from avalanche_ext.training.runner import ModelRunner, require_finite
from avalanche_ext.training.samples import TaskData
from avalanche_ext.training.schedule import restore_schedule, schedule_of


class _Opened(NamedTuple):
    visit: Visit
    unlabelled: bool
    data: TaskData
    progress: Progress
    backup: ModelBackup


class Learner:
    """`finished` is replaced whole when a task ends, so another thread may read it at any time."""

    def __init__(self, strategy: Host, parts: PartList, infers_task: bool) -> None:
        self.strategy, self.parts = strategy, parts
        strategy.model.to(strategy.device)
        self.runner = strategy.runner if isinstance(strategy, Loop) else ModelRunner(strategy.model, strategy.device)
        self.heads, self.runner.as_task = self.runner.heads, 0 if infers_task else None
        self.finished = FinishedTasks(Store(strategy.device), self.runner.call)
        self.plan: Plan | None = None
        self.task: CurrentTask | None = None
        self.as_built = plain_attributes(self.heads.tensors(0))
        self._groups = ParameterGroups(self.heads.model, strategy.optimizer, self.heads.common_name)
        self._opened: _Opened | None = None
        self._experiences = 0
        self._trained_by: int | None = None  # the thread whose task is trained, but not yet stored
        self._norms: list[float] = []
        self.reads_whole_batches: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        pickle_by_name(self.strategy.optimizer)
        return vars(self)

    @property
    def seed(self) -> int:
        return self.strategy.seed if isinstance(self.strategy, Loop) else 0

    @property
    def is_busy(self) -> bool:
        return self._opened is not None

    def progress(self) -> Progress:
        """As of the last finished task."""
        if self._opened is not None:
            return self._opened.progress
        schedule = schedule_of(self.strategy)
        # In a plugin's after_training_exp, the clock has not counted the experience yet.
        schedule["clock"]["train_exp_counter"] = max(self.strategy.clock.train_exp_counter, self._experiences)
        head = unused_head(self.heads, self.finished)
        return Progress(self.finished, self.plan, self.parts.states(), schedule, self.seed, head)

    def restore(self, progress: Progress) -> None:
        """All but the live model."""
        self.parts.restore(progress.parts)
        restore_schedule(self.strategy, progress.schedule)
        if isinstance(self.strategy, Loop):
            self.strategy.seed = progress.seed
        self.finished, self.plan, self._experiences, self._norms = progress.finished, progress.plan, 0, []
        self.runner.has_seen_labels = any(self.finished.store.labels) and self.finished.router is None

    def next_label(self) -> int:
        """Finished tasks beside a new one count as replay."""
        if self.runner.as_task is not None:
            return max((visit["task"] + 1 for visit in self.finished.history), default=0)
        labels = list(self.runner.by_task(self.strategy.experience))
        new = [label for label in labels if label not in self.finished] or labels
        if len(new) > 1:
            raise InputError(
                f"This experience holds the tasks {new}, and a plugin learns one at a time. Give each an experience "
                "of its own, or use the method's own strategy, which splits it."
            )
        return new[0]

    def open(self, label: int, unlabelled: bool) -> None:
        """Before the data and the model are adapted."""
        if self.finished.history and self.plan is None:
            raise InputError("This state was saved with inference_only=True, so it cannot train on. Load a whole one.")
        for latest in self.finished.store.labels[-1:]:
            self.finished.verify(latest)
        infers_task = self.runner.as_task is not None
        self.runner.as_task = label if infers_task else None
        experience, progress = self.runner.by_task(self.strategy.experience)[label], self.progress()
        visit = Visit(task=label, classes=classes(experience) if self.heads.grows else [])
        backup = ModelBackup(self.heads, progress, label)
        data = TaskData(self.strategy, None if infers_task else label)
        self._opened = _Opened(visit, unlabelled, data, progress, backup)
        self.runner.has_seen_labels |= label != 0 and not infers_task
        self.runner.enter(self.strategy.experience, self.strategy.train_mb_size)
        self.runner.default_task = label
        if not isinstance(self.strategy, Loop):
            self.runner.start_scaling(original(self.strategy, "optimizer_step").__module__.startswith("avalanche."))

    def choose_data(self) -> None:
        assert self._opened is not None
        self.parts.run(Part.choose_data, self._opened.data)

    def begin(self, pretrained: bool | None) -> None:
        assert self._opened is not None
        label, data = self._opened.visit["task"], self._opened.data
        trained = self._groups.install(self.strategy.optimizer, self.heads.tensors(label).parameters)
        caller = Caller(self.strategy, self.runner, label)
        caller.example = beginning.example_batch(caller, data)
        self.plan = self.plan or beginning.examine_model(caller, data, trained, pretrained)
        self.task = CurrentTask(caller, data, self.plan, self.finished, trained, self._opened.unlabelled)
        beginning.load_start(self.task)
        self.parts.run(Part.choose_start, self.task)
        self.parts.run(Part.begin, self.task)
        self.reads_whole_batches = isinstance(self.strategy.dataloader, BatchLoader)
        Ranks(self.strategy.model).require_equal(f"the start of task {label}", self.task.tensors.values())

    def end_training(self) -> None:
        """Storing waits for the other plugins, which may still change the weights, or until one of them reads it."""
        assert self.task is not None
        if self.task.step == 0:
            fix = "Check train_epochs, and that the data fills one batch."
            warnings.warn(f"Task {self.task.key} was not trained for a single step. {fix}", stacklevel=2)
        with torch.no_grad():
            self.parts.run(Part.finish, self.task)
        self._experiences = self.strategy.clock.train_exp_counter + 1
        self._trained_by, self._norms = threading.get_ident(), self._weight_norms()

    def store_if_trained(self) -> None:
        if self._trained_by == threading.get_ident():
            self._trained_by = None
            try:
                self._store()
            except BaseException:
                self.undo()
                raise

    def end_experience(self) -> None:
        if self._trained_by is None and self._norms not in ([], self._weight_norms()):
            warnings.warn(
                "A plugin changed the weights after another had read the finished task, so the task lacks that change. "
                "Put the plugin that changes them first.",
                stacklevel=2,
            )
        self.store_if_trained()

    def _weight_norms(self) -> list[float]:
        """Version counters miss a write through `.data`."""
        label = self.task.label if self.task else self.finished.store.labels[-1]
        parameters = self.heads.tensors(label).parameters.values()
        return [float(parameter.detach().norm()) for parameter in parameters if parameter.requires_grad]

    def _store(self) -> None:
        assert self._opened is not None and self.task is not None
        task, before = self.task, self.finished
        others_moved = any(part.moves_finished_tasks for part in self.parts)
        with torch.no_grad():
            if self._weight_norms() != self._norms:
                self.parts.run(Part.finish, task)
            require_finite(task.label, *(task.tensors[name] for name in task.trained))
            self.parts.run(Part.encode, task)
        task.finished = ending.with_task(task, self._opened.visit, self.as_built, others_moved)
        self.parts.run(Part.after_storing, task)
        Ranks(self.strategy.model).require_equal(f"the end of task {task.label}", task.tensors.values())
        ending.warn_if_dead(task)
        with private_randomness(self.strategy.device):
            ending.check_earlier_tasks(before, task.finished, task.label, others_moved)
            task.finished.record(task.label)
        self.finished = task.finished
        self._close()
        self._norms = self._weight_norms()

    def undo(self) -> None:
        if (opened := self._opened) is not None:
            self._close()
            self.restore(opened.progress)
            opened.backup.restore()

    def _close(self) -> None:
        self._opened = self.task = self._trained_by = self.runner.own_loss = None
        self.parts.run(Part.release)
        self.finished.store.drop_unused_values()
        self.heads.model.zero_grad()
        self.strategy.optimizer.state.clear()
