"""What `learn` and `learning` share: a plain dataset becomes the experience of one task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

from avalanche.benchmarks.scenarios import DatasetExperience, EagerCLStream
from avalanche.core import SupervisedPlugin
from avalanche.logging import InteractiveLogger
from tqdm import tqdm

from avalanche_ext.datasets.plain import Numbered, OnPlainSamples, labels_of, with_task_label
from avalanche_ext.engine.attempt import Naming
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.head_size import has_one_output, outputs_are_embeddings
from avalanche_ext.errors import InputError, require
from avalanche_ext.inspection.classes import MAX_CLASS_ID, Classes, Label, class_id, spelling
from avalanche_ext.inspection.targets import Targets
from avalanche_ext.serving.finished import FinishedTasks

MAX_UNUSED_COLUMNS = 1000


def experience_of(
    strategy: Any, dataset: Any, task: Label | None, collate_fn: Callable[..., Any] | None, in_own_loop: bool
) -> tuple[DatasetExperience, Any]:
    """The experience, and the user's dataset with each label as the number of its column."""
    engine, finished = strategy.method._attach(strategy), strategy._committed()
    label, name = _label_and_name(finished, engine.protected_task if task is None else task)
    if engine.infers_task and label in finished:
        raise InputError(f"With infer_task, task {task!r} cannot be trained further. Call forget({task!r}) first.")
    classes, columns = _classes_and_columns(engine, label, labels_of(dataset), in_own_loop, collate_fn is not None)
    dataset = dataset if columns is None else Numbered(dataset, columns)
    experience = as_experience(engine, labelled(dataset, label, collate_fn), label, Naming(name, classes))
    experience.is_numbered_by_us = task is None and label not in finished
    return experience, dataset


def labelled(dataset: Any, task: int, collate_fn: Callable[..., Any] | None) -> Any:
    columns = dataset.targets if isinstance(dataset, Numbered) else None
    return with_task_label(dataset, task, collate_fn and OnPlainSamples.of(collate_fn, dataset[0]), columns)


def as_experience(engine: Engine, dataset: Any, task: int, naming: Naming, stream: str = "train") -> DatasetExperience:
    experience = EagerCLStream(stream, [DatasetExperience(dataset=dataset)])[0]
    experience.current_experience = len(engine.finished.history)
    vars(experience).update(task_label=task, task_labels=[task], naming=naming, is_numbered_by_us=False)
    return experience


def _classes_and_columns(
    engine: Engine, task: int, given: list[Any] | None, in_own_loop: bool, is_collated: bool
) -> tuple[Classes, list[int | None] | None]:
    """The task's classes, and each sample's column. There are none if the targets are scores, or to be regressed."""
    targets, is_single = engine.host.targets, has_one_output(engine.heads, engine.plan)
    if given is None or (targets.need_tensors and targets.criterion is not None and not targets.wants_class_ids):
        return Classes(), None
    are_numbers, by_cross_entropy = not isinstance(given[0], str), targets.wants_class_ids and not in_own_loop
    if are_numbers and is_single and not by_cross_entropy:
        return Classes(), None
    is_protected = task == engine.protected_task
    if are_numbers and is_protected and not targets.may_be_classified:
        return engine.finished.outlines[task].classes, None
    if outputs_are_embeddings(engine.heads, targets, engine.runner.device):
        return Classes(), None if are_numbers else in_sorted_order(given)
    if any(isinstance(each, float) for each in given):
        if (odd := next((each for each in given if each % 1), None)) and by_cross_entropy and not is_collated:
            raise InputError(f"A sample has the label {odd}, which is no class. To regress, pass a loss such as MSE.")
        if odd or not targets.need_tensors:
            return Classes(), None
        given = list(map(int, given))
    labels = {each for each in set(given) if spelling(each) != str(targets.ignored)}
    own, is_returning = engine.own_classes, task in engine.finished
    known = _known_classes(engine, task) or _classes_of_model(own, labels, in_own_loop)
    if are_columns(known, own, labels, in_own_loop, is_returning):
        return known, [class_id(each) if each in labels else targets.ignored for each in given]
    if are_numbers and is_single:  # The model may score choices one by one, and those cannot be renumbered.
        known = known.extended(range(2 if max(given) > MAX_CLASS_ID else max(2, max(given) + 1)))
    if is_protected:
        known = _with_new_columns(known, labels)
    classes = _extended(known, labels, targets, in_own_loop)
    columns = {each: classes.column(each) for each in labels}
    return classes, [columns.get(each, targets.ignored) for each in given]


def in_sorted_order(labels: list[Any]) -> list[int | None]:
    """Each label's place among them all."""
    places = {each: at for at, each in enumerate(sorted(set(labels)))}
    return [places[each] for each in labels]


def are_columns(known: Classes, own: Classes, labels: set[Label], in_own_loop: bool, is_returning: bool) -> bool:
    """Whether the labels are the numbers of the model's `own` classes, with which the task's `known` ones begin."""
    return known.titles[: len(own.labels)] == own.titles and _number_its_columns(own, labels, in_own_loop, is_returning)


def _with_new_columns(known: Classes, labels: set[Label]) -> Classes:
    """A protected model is used without us, so a whole number must stay the number of its column."""
    ids = {each: class_id(each) for each in labels if known.column(each) is None}
    if known.are_numbered and not known.names and (words := sorted(each for each in ids if ids[each] is None)):
        raise InputError(
            f"The model's {len(known.labels)} outputs have no names, so the label {words[0]!r} could be any of them, "
            "or none. Give each label as the number of its output, and a new class the next number."
        )
    folded = {title.casefold(): title for title in known.titles}
    if twins := sorted(each for each in ids if isinstance(each, str) and each.casefold() in folded):
        raise InputError(
            f"The model has the class {folded[twins[0].casefold()]!r}, so {twins[0]!r} must be spelt so too."
        )
    if not ids or any(isinstance(each, str) and ids[each] is None for each in ids):
        return known
    width = 1 + max(MAX_CLASS_ID if each is None else each for each in ids.values())
    if width > len(known.labels) + len(ids) + MAX_UNUSED_COLUMNS:
        raise InputError(f"The model has {len(known.labels)} outputs. Number its new classes from there on.")
    if known.are_numbered:
        return known.extended(range(width))
    if any(class_id(each) is not None for each in known.labels):  # Its classes are called by numbers.
        return known
    return Classes(tuple(range(max(width, len(known.labels)))), tuple(known.titles))


def _known_classes(engine: Engine, label: int) -> Classes | None:
    """A task that returns keeps its columns. Under the router all tasks' logits are mixed, so they share theirs."""
    finished, is_routed = engine.finished, engine.infers_task
    if label not in finished and not (is_routed and finished.store.tasks):
        return None
    known = finished.shared_classes() if is_routed else finished.outlines[label].classes
    return replace(known, labels=tuple(finished.classes(None if is_routed else label)))


def _classes_of_model(own: Classes, labels: set[Label], in_own_loop: bool) -> Classes:
    """The classes that the model's config names, if the labels are among them: by name, or as their numbers."""
    if _number_its_columns(own, labels, in_own_loop, is_returning=False):
        kind = str if isinstance(next(iter(labels)), str) else int
        return Classes(tuple(map(kind, range(len(own.labels)))), tuple(own.titles))
    named = {column: each for each in labels if (column := own.column(each)) is not None} if own.labels else {}
    if named and (all(isinstance(each, str) for each in labels) or (len(named) == len(labels) and not in_own_loop)):
        return Classes(tuple(named.get(column, each) for column, each in enumerate(own.labels)))
    return Classes()


def _number_its_columns(own: Classes, labels: set[Label], in_own_loop: bool, is_returning: bool) -> bool:
    """Whether the labels are the numbers of the model's own classes. Those may be called 1 to 5, and then are names."""
    if not labels or not set(map(class_id, labels)) <= set(range(len(own.labels))):
        return False
    are_names = all(own.column(each) is not None and (isinstance(each, str) or not in_own_loop) for each in labels)
    # A few small numbers are far more likely a new task than the first of a model's thousand classes.
    return not are_names and (is_returning or 2 * len(labels) > len(own.labels))


def _extended(known: Classes, labels: set[Any], targets: Targets, in_own_loop: bool) -> Classes:
    """A user's own loop, and a criterion's `weight`, take a whole number for a column. So there it stays one."""
    weight = getattr(targets.criterion, "weight", None) if targets.wants_class_ids else None
    are_numbers, ids = not any(isinstance(each, str) for each in labels), list(map(class_id, labels))
    width = 1 + max(each or 0 for each in ids) if ids and None not in ids and known.are_numbered else None
    if are_numbers and labels and in_own_loop and width is None:
        cause = (
            f"these are {min(labels)} to {max(labels)}" if None in ids else f"the task has {list(known.labels[:10])}"
        )
        raise InputError(
            f"In your own loop, whole-number labels must be the numbers of the logits' columns, and {cause}. Give the "
            "labels as text, and train on the dataset that `learning` returns."
        )
    if weight is not None and width and width <= len(weight) and (are_numbers or len(labels) != len(weight)):
        labels = set(range(len(weight)))
    elif are_numbers and in_own_loop and width:
        labels = set(range(width))
    classes, ignored = known.extended(labels), targets.ignored
    if len(classes.labels) < 2:
        raise InputError(f"A task needs at least two classes, and this one has {list(classes.labels)}. Add another.")
    if len(known.labels) <= ignored < len(classes.labels) and classes.labels[ignored] != ignored:
        # The criterion would ignore the class in that column, so the ignored label takes it.
        classes = replace(classes, labels=(*classes.labels[:ignored], ignored, *classes.labels[ignored:]))
    if weight is not None and len(weight) != len(classes.labels) and not in_own_loop:
        raise InputError(
            f"The criterion has {len(weight)} weights, and this task has the {len(classes.labels)} classes "
            f"{list(classes.labels[:10])}. Give it one weight for each, in that order."
        )
    return classes


def _label_and_name(finished: FinishedTasks, task: Any) -> tuple[int, str | None]:
    unused = finished.unused_label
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
