"""Takes one task after another from data to stored bytes, and undoes one that fails."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from avalanche_ext.core.batched import as_numbers, equal_names
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.engine import checks, head_size, thawing
from avalanche_ext.engine.attempt import Attempt, Naming, Stage  # Checkpoints of version 0.3 look for Naming here.
from avalanche_ext.engine.draft import Draft
from avalanche_ext.engine.host import Batch, Host
from avalanche_ext.engine.imitation import Imitation
from avalanche_ext.engine.optimizers import ParameterGroups
from avalanche_ext.engine.part import Part, PartList
from avalanche_ext.engine.progress import ModelBackup, Progress, reset_model, show_latest_task, unused_head
from avalanche_ext.engine.runner import ModelRunner, require_finite
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.state_files import StateFiles, require_samples
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import Passes
from avalanche_ext.errors import InputError, UnsafeModelError, is_machine_failure
from avalanche_ext.inspection.attributes import plain_attributes
from avalanche_ext.inspection.classes import Classes
from avalanche_ext.inspection.heads import class_names, name_classes
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.roles import Plan, Role
from avalanche_ext.serving.finished import FinishedTasks, Visit
from avalanche_ext.store.tasks import Store


class Engine:
    """For each task, a host calls `open`, `choose_data` and `begin`. In each step it calls `forward`,
    `before_backward` and, with the other phases of `Part`, `run`. It ends with `end_training` and `commit`, or at any
    moment with `close`. attempt.py has the stages that these calls lead through.

    `finished` is replaced whole when a task is stored, so another thread may read it at any time.
    """

    host: Host

    def __init__(self, runner: ModelRunner, parts: PartList, groups: ParameterGroups, infer_task: bool | None) -> None:
        self.runner, self.heads, self.parts, self.groups = runner, runner.heads, parts, groups
        self.infer_task = infer_task  # None leaves it to the first task
        self.head_may_only_grow = False  # for a host whose other plugins keep a value per weight
        self.finished = FinishedTasks(Store(runner.device), runner.call)
        self.plan: Plan | None = None
        self.task: CurrentTask | None = None
        self.as_built = plain_attributes(self.heads.tensors(0))
        self.files = StateFiles()
        self.attempt: Attempt | None = None  # the latest, which may have ended
        self._before: Progress | None = None  # while a task is open
        self._data: TaskData | None = None
        self._has_warned_of_no_check = False
        self._norms: list[float] = []  # of the weights as we last left them, to notice another plugin's change

    @property
    def open_attempt(self) -> Attempt | None:
        return None if self.attempt is None or self.attempt.has_ended else self.attempt

    @property
    def infers_task(self) -> bool:
        """Whether tasks are found by the router. All of a strategy's tasks are, or none."""
        if self.infer_task is not None:
            return self.infer_task
        if self.finished.store.tasks:
            return self.finished.router is not None
        return self.open_attempt is not None and self.open_attempt.is_routed

    @property
    def imitation(self) -> Imitation | None:
        """Only a method that has this part can protect a trained model."""
        return next((part for part in self.parts if isinstance(part, Imitation)), None)

    @property
    def protected_task(self) -> int | None:
        return None if self.imitation is None else self.imitation.protected_task

    @property
    def own_classes(self) -> Classes:
        """Those that the model's config named before the first task."""
        return Classes(tuple(class_names(self.heads.model) if self.plan is None else self.plan.get("classes", ())))

    def open(self, attempt: Attempt) -> None:
        """Notes all that an undo needs. The host calls it before the model's head grows."""
        if self.finished.history and self.plan is None:
            raise InputError("This state was saved with inference_only=True, so it cannot train on. Load a whole one.")
        require_samples(self.plan, "train on")
        for latest in self.finished.store.labels[-1:]:
            self.finished.verify(latest)
        before = self.progress()
        attempt.undo_steps += [partial(self.restore, before), ModelBackup(self.heads, before, attempt.label).restore]
        task = None if attempt.is_routed else attempt.label
        self._data = TaskData(self.host, self.runner.device, task, has_targets=not attempt.protects)
        self._before, self.attempt = before, attempt

    def choose_data(self) -> None:
        self.parts.run(Part.choose_data, self._data)

    def begin(self, pretrained: bool | None) -> None:
        """Examines the model if this is the first task, and lets the parts choose where the task starts."""
        attempt, data = self.attempt, self._data
        assert attempt is not None and data is not None
        label, classes = attempt.label, attempt.naming.classes
        # The user holds a protected model, and may have changed it. So it goes on as it is, and not as it was stored.
        as_it_is = self.heads.tensors(label).parameters.copy() if label == self.protected_task else None
        if not classes.labels and not attempt.protects:
            self.restore_head_size(label)
        trained = self.groups.install(self.host.optimizer, self.heads.tensors(label).parameters)
        passes = Passes(self.host, self.runner, label, example=[])
        is_known = attempt.protects or label == self.protected_task
        passes = replace(passes, example=checks.example_batch(self.heads, passes, data, bool(classes.labels), is_known))
        if self.plan is None:
            self.plan = checks.examine_model(self.heads, passes, data, trained)
            self.plan["pretrained"] = self.plan["pretrained"] if pretrained is None else pretrained
        if has_new_head := bool(classes.labels) and not attempt.protects and self._fit_head(passes, data, classes):
            self.groups.install(self.host.optimizer, self.heads.tensors(label).parameters)
        elif classes.are_numbered and head_size.has_one_output(self.heads, self.plan):
            classes = Classes()  # The layer scores each choice in turn, and their number may vary.
        form = classes.form if attempt.protects else checks.form_of_targets(passes, data)
        attempt.naming = Naming(attempt.naming.name, replace(classes, form=form))
        draft = Draft(self.finished, label, self.plan["initial"])
        task = self.task = CurrentTask(self.host, self.heads, self.plan, passes, data, draft, attempt)
        self._load_start(task, has_new_head, as_it_is)
        checks.check_classes(task)
        self.notice_thawing(self.host.optimizer)
        self.run(Part.choose_start)
        self.run(Part.begin)
        self.host.require_same_on_all_processes(f"the start of task {label}", task.tensors.values())

    def run(self, phase: Callable[..., None]) -> None:
        for act in self.parts.acting_in(phase):
            act(self.task)

    def forward(self, batch: Batch) -> Nest:
        """The step's forward pass, on the rows of the task in progress."""
        assert self.task is not None
        forward: Callable[[Batch], Nest] = self.task.passes.outputs
        for around in self.parts.acting_in(Part.around_forward):
            forward = partial(around, self.task, forward)
        return forward(batch)

    def notice_thawing(self, optimizer: torch.optim.Optimizer) -> None:
        assert self.task is not None and self.plan is not None
        if names := thawing.newly_thawed(self.task, optimizer):
            self.plan = thawing.plan_after_thawing(names, self.task, self.plan, self.parts, self.heads)

    def before_backward(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        """Sets up the projection, and returns the terms that the host must add to the loss."""
        self.notice_thawing(optimizer)
        self.run(Part.before_backward)
        return [term for shape in self.parts.acting_in(Part.shape_loss) if (term := shape(self.task)) is not None]

    def end_training(self, may_be_loaded: bool = False) -> None:
        """Puts the weights in their final form. Until `commit`, others may still change them."""
        assert self.task is not None and self.attempt is not None
        if self.task.step == 0 and not may_be_loaded:
            fix = "Check train_epochs, and that the data fills one batch."
            warnings.warn(f"Task {self.task.key} was not trained for a single step. {fix}", stacklevel=2)
        with torch.no_grad():
            self.run(Part.finish)
        self._norms = self.weight_norms()
        self.attempt.move_to(Stage.TRAINED)

    def commit(self) -> None:
        """Stores the task that this thread has trained, if there is one. If that fails, the task is undone."""
        if self.attempt is not None and self.attempt.awaits_commit:
            try:
                self.attempt.move_to(Stage.ENDING)
                self._store(self.attempt)
            finally:
                self.close()

    def close(self) -> None:
        """Frees what the task needed, and undoes it unless it has been committed. It can be repeated."""
        if self._before is None or self.attempt is None:
            return
        self.parts.run(Part.release)
        self.task = None
        self._free_training_memory()
        if self.attempt.has_ended:
            self._norms = self.weight_norms() if self.attempt.stage == Stage.COMMITTED else []
        else:
            self.attempt.undo()
        self.finished.store.drop_unused_values()
        self._before = self._data = None

    def clear(self) -> None:
        self.close()
        self.attempt = None

    def warn_of_late_change(self) -> None:
        if self.open_attempt is None and self._norms and self._norms != (norms := self.weight_norms()):
            self._norms = norms
            warnings.warn(
                "The weights were changed after the task had been stored, so the task lacks that change. Put the "
                "plugin that changes them first, before any plugin that reads the finished task.",
                stacklevel=2,
            )

    def require_unchanged_model(self, action: str) -> None:
        """What a user has changed in a protected model must not be dropped in silence."""
        if self.open_attempt is None and (label := self.protected_task) is not None:
            stored, live = self.finished.store.values(label), self.heads.tensors(label)
            if changed := [name for name in live if name not in stored or not equal_names({name: live[name]}, stored)]:
                raise InputError(
                    f"The model's {changed[0]} has changed since the last update, and {action}() would not have that. "
                    "Call protect() again to take the model as it is, or make such changes inside `learning`."
                )

    def progress(self) -> Progress:
        """All that has been learnt, as of the last finished task."""
        if self.open_attempt is not None and self._before is not None:
            return self._before
        head = unused_head(self.heads, self.finished)
        return Progress(self.finished, self.plan, self.parts.states(), self.host.schedule(), self.host.seed, head)

    def restore(self, progress: Progress) -> None:
        """Puts back all but the live model."""
        self.parts.restore(progress.parts)
        self.host.restore_schedule(progress.schedule)
        self.host.seed, self.finished, self.plan, self._norms = progress.seed, progress.finished, progress.plan, []

    def forget(self, label: int) -> None:
        """Removes a finished task or, if anything fails, leaves all as it was."""
        before = self.progress()
        backups = [ModelBackup(self.heads, before, task) for task in {0, before.finished.store.labels[-1]}]
        try:
            finished = before.finished_without(label, self.heads)
            self.parts.run(Part.forget, label)
            self.restore_head_size(finished.store.labels[-1] if finished.store.tasks else None)
            reset_model(self.heads, before, label)
            head = unused_head(self.heads, finished) if label == 0 else before.unused_head
            states = self.parts.states() if finished.store.tasks else {}
            show_latest_task(self.heads, progress := replace(before, finished=finished, parts=states, unused_head=head))
            self.restore(progress)
        except BaseException:
            self.restore(before)
            for backup in backups:
                backup.restore()
            raise
        finished.store.drop_unused_values()
        for outline in finished.outlines.values():  # The config of each copy of the model names the classes too.
            if len(class_names(outline.model.model)) == len(outline.classes.labels) > 0:
                name_classes(outline.model.model, outline.classes.titles)

    def restore_head_size(self, label: int | None = None) -> None:
        """If any task has resized the head, it gets the size that task `label` has, or else the size as built."""
        outlines, weight = self.finished.outlines, head_size.head_weight(self.heads, self.plan)
        if self.plan is not None and weight and any(outline.classes.labels for outline in outlines.values()):
            stored = self.finished.store.tasks[label].get(weight) if label is not None and label in outlines else None
            rows = stored.form(self.finished.store)[0][0] if stored else len(self.plan["initial"][weight])
            own = self.own_classes.labels
            self._resize_head(label or 0, weight, own if len(own) == rows else range(rows))

    def _fit_head(self, passes: Passes, data: TaskData, classes: Classes) -> bool:
        """Gives the model an untrained head for these classes, and returns whether it could."""
        with private_randomness(self.runner.device):
            weight = head_size.head_weight(self.heads, self.plan)
            if weight is None or not head_size.decides_the_logits(self.heads, weight, passes, data):
                return False
        spare = len(self.heads.tensors(0)[weight]) - len(classes.labels) if self.head_may_only_grow else 0
        self._resize_head(passes.task, weight, [*classes.titles, *(f"unused {at}" for at in range(spare))])
        return True

    def _resize_head(self, label: int, weight: str, names: Sequence[object]) -> None:
        with private_randomness(self.runner.device, self.host.seed, "head", label):
            head_size.resize(self.heads.tensors(0), weight, names)

    def _load_start(self, task: CurrentTask, has_new_head: bool, as_it_is: Mapping[str, Tensor] | None) -> None:
        """A returning task goes on from its own tensors. A new one gets the shared weights and the initial head."""
        shared, tensors = task.store.shared, task.tensors
        if resized := [name for name in shared if name not in tensors or tensors[name].shape != shared[name].shape]:
            raise UnsafeModelError(
                f"{', '.join(resized)} changed shape, but earlier tasks share it. Let only Avalanche's classifiers "
                "grow, and add any adapter before the first task and before protect(). Or use ONE."
            )
        latest = task.store.tasks[task.earlier[-1]] if task.earlier else {}
        if removed := [name for name in latest if name not in tensors]:
            warnings.warn(
                f"The model no longer has {', '.join(removed[:3])}, which earlier tasks use, so save() will refuse. "
                "Keep the old layers in the model, or use Avalanche's save_checkpoint.",
                stacklevel=2,
            )
        if task.returning:
            stored = {name: kept.form(task.store)[0] for name, kept in task.store.tasks[task.label].items()}
            fitting = [n for n in tensors.parameters if n in stored and not self.heads.in_head(n)]
            if smaller := [name for name in fitting if math.prod(stored[name]) > tensors[name].numel()]:
                raise UnsafeModelError(
                    f"Task {task.label} was trained with a larger {smaller[0]} than the model now has. Give the model "
                    f"that layer again, in the shape {tuple(stored[smaller[0]])}, before training the task further."
                )
            if as_it_is is None:
                task.inherit(task.label, [name for name in tensors if task.role(name) != Role.CLASSES])
            elif head := {name: as_it_is[name] for name in task.names(Role.HEAD)}:
                tensors.assign(head)  # New classes only add rows.
                rows = task.classes_of(task.label).labels or range(len(next(iter(head.values()))))
                task.known_columns = list(range(len(rows)))
        elif not task.protects and (task.earlier or task.classes.labels):
            tensors.assign(shared)
            if not self.heads.multi_heads:
                task.start_from_initial_head(self.own_classes, has_new_head)

    def _store(self, attempt: Attempt) -> None:
        assert self.task is not None
        task, draft, label = self.task, self.task.draft, self.task.label
        others_moved = any(part.moves_finished_tasks for part in self.parts)
        self._free_training_memory()
        with torch.no_grad():
            if self.weight_norms() != self._norms:
                self.run(Part.finish)
            require_finite(label, *(task.tensors[name] for name in task.trained | task.thawed))
            self.run(Part.encode)
        tensors = self.heads.tensors(label)  # A forward pass may have registered a buffer.
        store = draft.encoded(tensors)
        tensors.assign(store.values(label))
        outline = checks.outline_of(task, self.heads, self.as_built)._replace(name=attempt.naming.name)
        draft.add_task(store, outline, Visit(task=label, classes=attempt.head_ids), self.as_built, others_moved)
        self.run(Part.after_storing)
        self.host.require_same_on_all_processes(f"the end of task {label}", task.tensors.values())
        try:
            checks.warn_if_dead(task)
            with private_randomness(self.runner.device):
                checks.check_earlier_tasks(self.finished, draft.finished, label, others_moved)
                reason = draft.finished.record(label)
        except Exception as error:
            if is_machine_failure(error):  # The task is whole. The checks that are left run when it is next used.
                self._publish(attempt, draft.finished)
            raise
        self._publish(attempt, draft.finished)
        if reason is not None and not self._has_warned_of_no_check:
            self._has_warned_of_no_check = True
            warnings.warn(f"A later change of task {label} would go unnoticed, because {reason}.", stacklevel=2)

    def _publish(self, attempt: Attempt, finished: FinishedTasks) -> None:
        self.finished = finished
        attempt.move_to(Stage.COMMITTED)

    def weight_norms(self) -> list[float]:
        """Norms show a write through `.data`, which torch's version counters miss."""
        label = self.task.label if self.task else self.finished.store.labels[-1]
        parameters = self.heads.tensors(label).parameters.values()
        return as_numbers([parameter.detach().norm() for parameter in parameters if parameter.requires_grad])

    def _free_training_memory(self) -> None:
        self.heads.model.zero_grad()
        self.host.optimizer.state.clear()
