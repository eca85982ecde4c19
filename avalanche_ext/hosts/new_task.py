"""What `learn` and `learning` share: a plain dataset becomes the experience of one task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from avalanche.benchmarks.scenarios import DatasetExperience, EagerCLStream
from avalanche.core import SupervisedPlugin
from avalanche.logging import InteractiveLogger
from torch import nn
from tqdm import tqdm

from avalanche_ext.datasets.plain import Numbered, OnPlainSamples, extended, labels_of, with_task_label
from avalanche_ext.engine.engine import Naming
from avalanche_ext.engine.head_size import has_one_output
from avalanche_ext.errors import InputError, require
from avalanche_ext.inspection.targets import Targets
from avalanche_ext.serving.finished import FinishedTasks, Label


def experience_of(
    strategy: Any, dataset: Any, task: Label | None, collate_fn: Callable[..., Any] | None, in_own_loop: bool
) -> tuple[DatasetExperience, Any]:
    """The experience, and the user's dataset with each label as the number of its column."""
    strategy.method._attach(strategy)
    finished, infers_task = strategy.method._finished, strategy.method._engine.infers_task
    label, name = _label_and_name(finished, task)
    if infers_task and label in finished:
        raise InputError(f"With infer_task, task {task!r} cannot be trained further. Call forget({task!r}) first.")
    targets, labels, classes = Targets(strategy._criterion), labels_of(dataset), None
    is_regression = targets.need_tensors and not isinstance(targets.criterion, nn.CrossEntropyLoss | nn.NLLLoss | None)
    engine = strategy.method._engine
    is_score = labels is not None and not isinstance(labels[0], str) and has_one_output(engine.heads, engine.plan)
    if labels is not None and not is_regression and not is_score:
        # Without task labels all tasks' logits are mixed, so they all share one list of classes.
        has_classes = bool(finished.store.tasks) if infers_task else label in finished
        known = finished.classes(None if infers_task else label) if has_classes else []
        classes = extended(known, labels, targets.ignored, as_they_are=in_own_loop)
        dataset = Numbered(dataset, labels, classes)
    labelled = with_task_label(
        dataset, label, collate_fn and OnPlainSamples(collate_fn), dataset.targets if classes else None
    )
    experience = EagerCLStream("train", [DatasetExperience(dataset=labelled)])[0]
    experience.current_experience = len(finished.history)
    vars(experience).update(task_label=label, task_labels=[label], naming=Naming(name, classes))
    return experience, dataset


def _label_and_name(finished: FinishedTasks, task: Any) -> tuple[int, str | None]:
    unused = max((visit["task"] + 1 for visit in finished.history), default=0)
    if task is None:
        return unused, None
    if isinstance(task, str) and task:
        return (unused if (known := finished.named(task)) is None else known), str(task)
    require(isinstance(task, Integral) and int(task) >= 0, "task", task, "a name, or a whole number from 0")
    return int(task), getattr(finished.outlines.get(int(task)), "name", None)


class _ProgressBar(SupervisedPlugin):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.bar = tqdm(desc=title, unit="step", disable=None)  # None shows it only on a terminal.

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.bar.total = len(strategy.dataloader) * strategy.train_epochs

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.bar.update()

    def __reduce__(self) -> tuple[Any, ...]:
        return SupervisedPlugin, ()  # A checkpoint has no use for it.


@contextmanager
def progress_bar(strategy: Any, task: Label) -> Iterator[None]:
    """One bar for the whole task, in place of the many that Avalanche's InteractiveLogger prints."""
    plugin, loggers = _ProgressBar(f"Learning {task!r}"), strategy.evaluator.loggers
    strategy.evaluator.loggers = [logger for logger in loggers if type(logger) is not InteractiveLogger]
    strategy.plugins.append(plugin)
    try:
        with plugin.bar:
            yield
    finally:
        strategy.plugins.remove(plugin)
        strategy.evaluator.loggers = loggers
