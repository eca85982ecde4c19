"""Where a method meets Avalanche: each plugin hook drives the engine one step further, in the order of this file."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from avalanche.core import SupervisedPlugin

from avalanche_ext.compat.overrides import is_users, override
from avalanche_ext.datasets.collating import collator_of
from avalanche_ext.datasets.experiences import require_samples, stream_lacks_task_labels
from avalanche_ext.engine.attempt import Attempt
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.optimizers import ParameterGroups
from avalanche_ext.engine.part import Part, PartList
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.errors import InputError
from avalanche_ext.hosts import combinations
from avalanche_ext.hosts.adapter import AvalancheHost
from avalanche_ext.hosts.dispatch import Dispatcher
from avalanche_ext.hosts.endings import Endings
from avalanche_ext.hosts.hosting import make_host
from avalanche_ext.hosts.loaders import BatchLoader
from avalanche_ext.hosts.other_plugins import OtherPlugins, keeps_samples, marked_as
from avalanche_ext.inspection.heads import unwrapped


class Hooks(SupervisedPlugin):
    needs_task_labels: ClassVar[bool] = True  # By default, it then gets the router on a stream without them.
    can_be_one_network: ClassVar[bool] = False  # With no router, it can learn such a stream as a single task.
    pretrained: bool | None
    allow_revisit: bool
    infer_task: bool | None
    _parts: PartList
    # These four exist once the plugin has been attached to a strategy.
    _engine: Engine
    _host: AvalancheHost
    _dispatcher: Dispatcher
    _endings: Endings
    _read_whole_batches: bool | None = None
    _tasks_by_experience: dict[int, int] = {}  # by Avalanche's clock; replaced, never changed

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._prepare_for_task(strategy)
        self._engine.clear()  # A second interrupt may have cut an undo short.

    def before_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        engine, labels, others = self._engine, self._host.labels, OtherPlugins(strategy)
        engine.clear()  # An error from here on is not the last task's.
        attempt = self._attempt_at(strategy)
        experience = strategy.experience if attempt.is_routed else labels.by_task(strategy.experience)[attempt.label]
        # Under the router, other plugins' old samples count as the new task's, so its head needs their classes too.
        replays = attempt.is_routed and (others.read_the_head or keeps_samples(strategy))
        labels.replayed = [each for visit in engine.finished.history if replays for each in visit["classes"]]
        attempt.head_ids = labels.classes(experience) if engine.heads.grows and not attempt.protects else []
        attempt.undo_steps.append(others.restore)
        engine.open(attempt)
        engine.head_may_only_grow, self._host.preparation = others.read_the_head, None
        self._tasks_by_experience = self._tasks_by_experience | {strategy.clock.train_exp_counter: attempt.label}
        strategy.experience = marked_as(strategy.experience, attempt.label, strategy)
        self._update_labels()
        labels.enter(strategy.experience, strategy.train_mb_size)
        labels.default = attempt.label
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
        for term in self._engine.before_backward(strategy.optimizer):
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
        """Makes STIL's bases and OSN's coded masks, and stores the task. hosting.py calls this hook last."""
        self._engine.warn_of_late_change()
        self._engine.commit()
        self._endings.note_ending(self._engine.attempt)

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._attach(strategy)

    def after_eval_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        """Avalanche's loaders, and Replay's, take the collator from the adapted dataset."""
        if (collator := collator_of(strategy.adapted_dataset)) is not strategy.adapted_dataset.collate_fn:
            strategy.adapted_dataset = copy.copy(strategy.adapted_dataset)
            strategy.adapted_dataset.collate_fn = collator

    def _attach(self, strategy: Any) -> Engine:
        """Runs at every call, because loading one of Avalanche's checkpoints moves a plugin to another object."""
        combinations.check_combination(self, Hooks, strategy)
        make_host(strategy)
        if "_engine" not in vars(self):
            runner = ModelRunner(strategy.model.to(strategy.device), strategy.device)
            groups = ParameterGroups.of(runner.heads.model, strategy.optimizer, runner.heads.rename)
            self._engine = Engine(runner, self._parts, groups, self.infer_task)
        if unwrapped(strategy.model) is not self._engine.heads.model:
            raise InputError(f"This {type(self).__name__} holds another model's tasks. Build one for each model.")
        if "_host" not in vars(self):
            self._engine.host = self._host = AvalancheHost(strategy, self._engine.runner)
            self._dispatcher, self._endings = Dispatcher(self._engine, self._host), Endings()
        self._strategy = strategy
        self._host.follow(strategy)
        self._update_labels()
        override(strategy, {} if self._host.calls_model_directly else {"forward": self._dispatched})
        return self._engine

    def _prepare_for_task(self, strategy: Any) -> None:
        engine = self._attach(strategy)
        if engine.host is not self._host:
            raise InputError("A `learning` block is still open. Leave it before you train another task.")
        if engine.open_attempt is None:  # A run that was saved within a task goes on with it.
            engine.clear()

    def _end_training(self, may_be_loaded: bool = False) -> None:
        self._engine.end_training(may_be_loaded)
        self._host.experiences_ended = self._strategy.clock.train_exp_counter + 1

    def _dispatched(self, _forward: object) -> Any:
        return self._dispatcher.forward()

    def _update_labels(self) -> None:
        engine, labels, current = self._engine, self._host.labels, getattr(self._engine.open_attempt, "label", 0)
        labels.forced = current if engine.infers_task else None
        labels.have_been_seen = not engine.infers_task and any([*engine.finished.store.labels, current])

    def _attempt_at(self, strategy: Any) -> Attempt:
        """Says which task the strategy's experience is, or refuses it."""
        experience, finished = strategy.experience, self._engine.finished
        require_samples(experience)
        if naming := vars(experience).get("naming"):  # Only `learn` and `learning` give one.
            attempt = Attempt(experience.task_label, naming, is_routed=self._engine.infers_task)
            attempt.protects, is_numbered_by_us = vars(experience).get("protects", False), experience.is_numbered_by_us
        else:
            label = self._next_label(strategy, is_routed := self._infers_task_of(experience))
            unlabelled = label == 0 and {visit["task"] for visit in finished.history} == {0} and not self.allow_revisit
            naming = combinations.naming_in_stream(finished, label, experience, is_routed)
            attempt = Attempt(label, naming, unlabelled=unlabelled, is_routed=is_routed)
            is_numbered_by_us = is_routed or (label == 0 and not self.allow_revisit)
        self._endings.check_new(experience.dataset if is_numbered_by_us else None, attempt, strategy.train_mb_size)
        combinations.require_one_model(self._engine.protected_task, attempt.label)
        is_meant = attempt.protects or attempt.label == self._engine.protected_task
        combinations.check_experience(self, strategy, attempt.unlabelled and not is_meant, attempt.is_routed)
        if attempt.label in finished and not self.allow_revisit and not is_meant:
            combinations.warn_of_training_again(self, finished.name(attempt.label), experience, attempt.unlabelled)
        return attempt

    def _infers_task_of(self, experience: Any) -> bool:
        """Unless the user has chosen, the first experience's stream decides for all tasks."""
        engine = self._engine
        if self.infer_task is not None:
            return self.infer_task
        if engine.finished.store.tasks:
            if engine.infers_task:
                combinations.require_no_task_label(self, experience)
            return engine.infers_task
        if routes := self.needs_task_labels and not self.allow_revisit and stream_lacks_task_labels(experience):
            combinations.announce_router(self)
        return routes

    def _next_label(self, strategy: Any, infers_task: bool) -> int:
        """Finished tasks beside a new one count as replay."""
        finished = self._engine.finished
        if infers_task:
            return finished.unused_label
        labels = list(self._host.labels.by_task(strategy.experience))
        new = [label for label in labels if label not in finished] or labels
        if len(new) > 1:
            raise InputError(
                f"This experience holds the tasks {new}, and a plugin learns one at a time. Give each an experience "
                "of its own, or use the method's own strategy, which splits it."
            )
        return new[0]

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Undoes the task in progress, unless it has been committed, and adds to the error which of the two it is."""
        strategy = self._strategy
        with self._engine.runner.autocast_in_passes_only():
            try:
                yield
            except BaseException as error:
                self._engine.close()
                strategy._train_cleanup()
                strategy.is_training = False
                self._endings.explain(error, self._engine.attempt)
                raise
