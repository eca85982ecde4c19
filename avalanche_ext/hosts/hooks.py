"""Where a method meets Avalanche: each plugin hook drives the engine one step further, in the order of this file."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from avalanche.core import SupervisedPlugin

from avalanche_ext.compat.overrides import is_users, override
from avalanche_ext.datasets.collating import collator_of
from avalanche_ext.datasets.experiences import have_same_samples, require_samples, stream_lacks_task_labels
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.optimizers import ParameterGroups
from avalanche_ext.engine.part import Part, PartList
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.errors import InputError
from avalanche_ext.hosts import combinations, stock
from avalanche_ext.hosts.adapter import AvalancheHost
from avalanche_ext.hosts.dispatch import Dispatcher
from avalanche_ext.hosts.loaders import BatchLoader
from avalanche_ext.hosts.other_plugins import OtherPlugins, keeps_samples, marked_as
from avalanche_ext.inspection.heads import unwrapped


class Hooks(SupervisedPlugin):
    works_without_labels: ClassVar[bool] = False  # It can learn a stream without task labels as one network.
    routes_by_itself: ClassVar[bool] = True  # By default, it gets the router on such a stream.
    pretrained: bool | None
    allow_revisit: bool
    infer_task: bool | None
    _parts: PartList
    # These three exist once the plugin has been attached to a strategy.
    _engine: Engine
    _host: AvalancheHost
    _dispatcher: Dispatcher
    _read_whole_batches: bool | None = None
    _tasks_by_experience: dict[int, int] = {}  # by Avalanche's clock; replaced, never changed
    _other_plugins: OtherPlugins | None = None  # as they were before the task
    _interrupted: Any = None  # the data of a task that was stored, although `train` then raised an error

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._attach(strategy)
        self._require_no_own_loop()
        self._undo()  # An interrupt may have fallen between two hooks.

    def before_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        require_samples(strategy.experience)
        self._take_back_if_retried(strategy.experience.dataset)
        engine, labels = self._engine, self._host.labels
        naming = vars(strategy.experience).get("naming")  # Only `learn` and `learning` give one.
        infers_task = engine.infers_task if naming else self._infers_task_of(strategy.experience)
        label = strategy.experience.task_label if naming else self._next_label(strategy, infers_task)
        unlabelled = label == 0 and {visit["task"] for visit in engine.finished.history} == {0}
        unlabelled = unlabelled and not self.allow_revisit and naming is None
        combinations.check_experience(self, strategy, unlabelled, infers_task)
        if naming is None:
            combinations.check_stream_for(engine.finished, None if infers_task else label, not infers_task)
        if label in engine.finished and not self.allow_revisit:
            combinations.warn_of_training_again(self, engine.finished.name(label), strategy.experience, unlabelled)
        experience = strategy.experience if infers_task else labels.by_task(strategy.experience)[label]
        others = OtherPlugins(strategy)
        # Under the router, other plugins' old samples count as the new task's, so its head needs their classes too.
        replays = infers_task and (others.read_the_head or keeps_samples(strategy))
        labels.replayed = [each for visit in engine.finished.history if replays for each in visit["classes"]]
        engine.open(label, labels.classes(experience) if engine.heads.grows else [], unlabelled, infers_task, naming)
        self._other_plugins, self._host.preparation = others, None
        engine.head_may_only_grow = others.read_the_head
        self._tasks_by_experience = self._tasks_by_experience | {strategy.clock.train_exp_counter: label}
        strategy.experience = marked_as(strategy.experience, label, strategy)
        self._update_labels()
        labels.enter(strategy.experience, strategy.train_mb_size)
        labels.default = label
        engine.runner.start_scaling(is_users(strategy, "optimizer_step"))

    def after_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.after_eval_dataset_adaptation(strategy)
        self._engine.choose_data()

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._host.start_task()
        self._engine.begin(self.pretrained)
        self._read_whole_batches = isinstance(strategy.dataloader, BatchLoader)

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._host.forget_length()
        self._engine.run(Part.before_epoch)

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._dispatcher.step_begins = True

    def before_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        for term in self._engine.before_backward():
            strategy.loss += term

    def after_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._engine.run(Part.constrain_gradient)

    def before_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._engine.run(Part.before_update)

    def after_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            self._engine.run(Part.constrain_step)

    def after_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._engine.run(Part.after_step)

    def after_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._engine.run(Part.after_epoch)

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._engine.end_training()
        self._host.experiences_ended = strategy.clock.train_exp_counter + 1
        strategy.plugins.append(
            StoreTask(self._engine, self._confirm)
        )  # Avalanche's loop over the plugins reaches it last.

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._attach(strategy).store()

    def after_eval_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        """Avalanche's loaders, and Replay's, take the collator from the adapted dataset."""
        if (collator := collator_of(strategy.adapted_dataset)) is not strategy.adapted_dataset.collate_fn:
            strategy.adapted_dataset = copy.copy(strategy.adapted_dataset)
            strategy.adapted_dataset.collate_fn = collator

    def _attach(self, strategy: Any) -> Engine:
        """Runs at every call, because loading one of Avalanche's checkpoints moves a plugin to another object."""
        combinations.check_combination(self, Hooks, strategy)
        if "_engine" not in vars(self):
            runner = ModelRunner(strategy.model.to(strategy.device), strategy.device)
            groups = ParameterGroups.of(runner.heads.model, strategy.optimizer, runner.heads.rename)
            self._engine = Engine(runner, self._parts, groups, self.infer_task)
        if unwrapped(strategy.model) is not self._engine.heads.model:
            raise InputError(f"This {type(self).__name__} holds another model's tasks. Build one for each model.")
        if "_host" not in vars(self):
            self._engine.host = self._host = AvalancheHost(strategy, self._engine.runner)
            self._dispatcher = Dispatcher(self._engine, self._host)
        self._strategy = strategy
        self._host.follow(strategy)
        self._update_labels()
        if getattr(strategy, "method", None) is not self:
            override(strategy, stock.wrappers_for(self._dispatcher, self._undoing_on_error))
        else:  # Our strategies need no wrapper, except around a `forward` with which a subclass has replaced ours.
            override(strategy, {} if self._host.calls_model_directly else {"forward": self._dispatched})
        return self._engine

    def _require_no_own_loop(self) -> None:
        if self._engine.host is not self._host:
            raise InputError("A `learning` block is still open. Leave it before you train another task.")

    def _dispatched(self, _forward: object) -> Any:
        return self._dispatcher.forward()

    def _update_labels(self) -> None:
        engine, labels, current = self._engine, self._host.labels, self._engine.open_label or 0
        labels.forced = current if engine.infers_task else None
        labels.have_been_seen = not engine.infers_task and any([*engine.finished.store.labels, current])

    def _infers_task_of(self, experience: Any) -> bool:
        """Unless the user has chosen, the first experience's stream decides for all tasks."""
        engine = self._engine
        if self.infer_task is not None:
            return self.infer_task
        if engine.finished.store.tasks:
            if engine.infers_task:
                combinations.require_no_task_label(self, experience)
            return engine.infers_task
        if routes := self.routes_by_itself and not self.allow_revisit and stream_lacks_task_labels(experience):
            combinations.announce_router(self)
        return routes

    def _next_label(self, strategy: Any, infers_task: bool) -> int:
        """Finished tasks beside a new one count as replay."""
        finished = self._engine.finished
        if infers_task:
            return max((visit["task"] + 1 for visit in finished.history), default=0)
        labels = list(self._host.labels.by_task(strategy.experience))
        new = [label for label in labels if label not in finished] or labels
        if len(new) > 1:
            raise InputError(
                f"This experience holds the tasks {new}, and a plugin learns one at a time. Give each an experience "
                "of its own, or use the method's own strategy, which splits it."
            )
        return new[0]

    def _take_back_if_retried(self, dataset: Any) -> None:
        """Training the same data again after such an error is a second attempt, and must not add a second task."""
        if self._interrupted is not None and have_same_samples(self._interrupted, dataset):
            self._engine.take_back()
            self._undo()
            self._update_labels()
        self._confirm()

    def _undo(self) -> None:
        was_stored = self._engine.can_take_back
        self._engine.undo()
        if self._other_plugins is not None and not was_stored:
            self._other_plugins.restore()
            self._other_plugins = None

    def _confirm(self) -> None:
        self._engine.confirm()
        self._other_plugins = self._interrupted = None

    @contextmanager
    def _undoing_on_error(self) -> Iterator[None]:
        """Undoes the task in progress. One that is fully trained is stored, whatever another plugin then raises."""
        strategy = self._strategy
        with self._engine.runner.autocast_in_passes_only():
            try:
                yield
            except BaseException:
                strategy.plugins[:] = [plugin for plugin in strategy.plugins if not isinstance(plugin, StoreTask)]
                try:
                    self._engine.store()
                finally:
                    if self._engine.can_take_back and self._interrupted is None and self._other_plugins is not None:
                        self._interrupted = strategy.experience.dataset
                        self._other_plugins.note_changes()
                    self._undo()
                    strategy._train_cleanup()
                    strategy.is_training = False
                raise


class StoreTask(SupervisedPlugin):
    """Has the last `after_training_exp`, in which STIL's bases and OSN's coded masks are made. So the weights that
    other plugins write in theirs still count. It is in the strategy's list only for that one hook.
    """

    def __init__(self, engine: Engine, confirm: Callable[[], None]) -> None:
        super().__init__()
        self._engine, self._confirm = engine, confirm

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        strategy.plugins.remove(self)
        self._engine.warn_of_late_change()
        self._engine.store()
        self._confirm()

    def __reduce__(self) -> tuple[Any, ...]:
        return SupervisedPlugin, ()  # Pickling has stored the task already, so nothing is left to do.
