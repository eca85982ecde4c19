"""Where a method meets Avalanche's loop: each callback runs one phase of its parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from avalanche.core import SupervisedPlugin

from avalanche_ext.arguments import Common
from avalanche_ext.compat.overrides import override
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.heads import TaskDescription, grow, unwrapped
from avalanche_ext.parts.part import Part
from avalanche_ext.plugins.combinations import check_combination, check_experience_size, warn_of_new_classes
from avalanche_ext.plugins.dispatch import Dispatcher
from avalanche_ext.plugins.learner import Learner
from avalanche_ext.plugins.part_list import PartList
from avalanche_ext.training.experiences import classes
from avalanche_ext.training.host import Host
from avalanche_ext.training.loop import Loop


@dataclass(kw_only=True, eq=False)
class Callbacks(Common, SupervisedPlugin):
    works_without_labels: ClassVar[bool] = False

    def _set_parts(self, parts: PartList) -> None:
        self._parts = parts
        self._learner: Learner | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._learner is not None:
            self._learner.store_if_trained()
        return dict(vars(self))

    def _attach(self, strategy: Host) -> Learner:
        """Done at each call, because loading one of Avalanche's checkpoints moves a plugin to another object."""
        check_combination(self, Callbacks, strategy)
        learner = self._learner = self._learner or Learner(strategy, self._parts, self.infer_task)
        if unwrapped(strategy.model) is not learner.heads.model:
            raise InputError(f"This {type(self).__name__} holds another model's tasks. Build one for each model.")
        learner.strategy, dispatcher = strategy, Dispatcher(learner)
        wrappers: dict[str, Callable[..., Any]] = {
            "forward": dispatcher.forward,
            "_eval_exp": dispatcher.evaluate_experience,
            "model_adaptation": self._adapt_only_in_training,
            "make_optimizer": self._leave_the_optimizer,
            "_before_training_exp": self._open_task,
            "_train_exp": self._undoing_on_error,
            "_after_training_exp": self._close_task,
        }
        if strategy._criterion is None:
            wrappers["criterion"] = dispatcher.criterion
        if not isinstance(strategy, Loop):
            wrappers["_unpack_minibatch"] = dispatcher.unpack_minibatch
            wrappers |= {"backward": dispatcher.backward, "optimizer_step": dispatcher.optimizer_step}
        override(strategy, wrappers)
        return learner

    @property
    def _attached(self) -> Learner:
        assert self._learner is not None
        return self._learner

    def _adapt_only_in_training(self, adapt: Callable[..., torch.nn.Module], *args: Any) -> torch.nn.Module:
        learner, strategy = self._attached, self._attached.strategy
        label, by_own_label = learner.runner.as_task, learner.heads.grows and not isinstance(strategy, Loop)
        if strategy.is_training and label is not None and by_own_label:
            task = TaskDescription(label, classes(strategy.experience), strategy.experience)
            grow(strategy.model, task, strategy.device, learner.seed)
            return strategy.model
        return adapt(*args) if strategy.is_training else strategy.model

    def _leave_the_optimizer(self, make: Callable[..., None], **kwargs: Any) -> None:
        """Avalanche's own would add every parameter, also those that the user left out."""
        if not make.__module__.startswith("avalanche."):
            make(**kwargs)

    def _open_task(self, prepare: Callable[..., None], **kwargs: Any) -> None:
        def open_and_prepare() -> None:
            learner = self._attached
            label, seen = learner.next_label(), {visit["task"] for visit in learner.finished.history}
            unlabelled = label == 0 and seen == {0} and not self.allow_revisit
            if unlabelled and not self.works_without_labels:
                raise InputError(
                    f"{type(self).__name__.removesuffix('Plugin')} needs task labels, but this is a second experience "
                    "with label 0. Pass infer_task=True to do without labels, build the benchmark with "
                    "return_task_id=True, or pass allow_revisit=True to train task 0 further."
                )
            if self.works_without_labels or self.infer_task:
                check_experience_size(self, learner.strategy, unlabelled)
            if unlabelled:
                warn_of_new_classes(learner.strategy.experience)
            learner.open(label, unlabelled)
            prepare(**kwargs)

        self._undoing_on_error(open_and_prepare)

    def _close_task(self, notify: Callable[..., None], **kwargs: Any) -> None:
        def notify_and_store() -> None:
            try:
                notify(**kwargs)
            finally:  # Another plugin's error does not undo a task that is trained.
                self._attached.end_experience()

        self._undoing_on_error(notify_and_store)

    def _undoing_on_error(self, work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            with self._attached.runner.autocast_in_passes_only():
                work(*args, **kwargs)
        except BaseException:
            strategy = self._attached.strategy
            self._attached.undo()
            strategy._train_cleanup()
            strategy.is_training = False
            raise

    def _run(self, phase: Callable[..., None]) -> None:
        for act in self._parts.acting_in(phase):
            act(self._attached.task)

    def before_training(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._attach(strategy).undo()  # An interrupt may have fallen between two callbacks.

    def before_eval(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._attach(strategy).store_if_trained()

    def after_train_dataset_adaptation(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._attached.choose_data()

    def before_training_exp(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._attached.begin(self.pretrained)

    def before_training_epoch(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        vars(self._attached.task).pop("steps", None)  # Another plugin may have changed the loader or the epochs.
        self._run(Part.before_epoch)

    def before_forward(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._run(Part.before_step)

    def before_backward(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        for shape_loss in self._parts.acting_in(Part.shape_loss):
            if (term := shape_loss(self._attached.task)) is not None:
                strategy.loss += term

    def after_backward(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._run(Part.constrain_gradient)

    def before_update(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._run(Part.before_update)

    def after_update(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            self._run(Part.constrain_step)

    def after_training_iteration(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._run(Part.after_step)

    def after_training_epoch(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._run(Part.after_epoch)

    def after_training_exp(self, strategy: Host, *args: Any, **kwargs: Any) -> None:
        self._attached.end_training()
