"""`evaluate`, and the validation set of `learn`: a task's accuracy and loss on a plain dataset."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn
from torch.utils.data import Subset

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.tree import Values
from avalanche_ext.datasets.batches import read
from avalanche_ext.datasets.plain import Numbered, labels_of
from avalanche_ext.engine.checks import unfit_inputs
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.head_size import has_one_output, outputs_are_embeddings
from avalanche_ext.engine.host import Batch
from avalanche_ext.errors import DivergedError, InputError, is_machine_failure
from avalanche_ext.hosts.new_task import are_columns, in_sorted_order, labelled
from avalanche_ext.inspection.accuracy import Accuracy
from avalanche_ext.inspection.classes import Classes, Label, class_id, spelling
from avalanche_ext.inspection.nests import Nest, logits_of, row_count, take_rows, to_device
from avalanche_ext.inspection.targets import Kind, Targets
from avalanche_ext.inspection.tensors import NamedTensors

Scores = dict[str, float | None]
Forward = Callable[[Batch], Nest]


def evaluate(strategy: Any, dataset: Any, task: Label | None, collate_fn: Callable[..., Any] | None) -> Scores:
    engine, finished = strategy.method._attach(strategy), strategy._committed()
    attempt, label = engine.open_attempt, None
    if attempt is not None and task in (None, attempt.naming.name, attempt.label):
        label, classes = attempt.label, attempt.naming.classes
    elif task is None and not finished.store.tasks:
        label, classes = 0, engine.own_classes
    elif task is None and finished.router is not None:
        classes = Classes(tuple(finished.classes(None)), finished.shared_classes().names)
    else:
        label = finished.label(task)
        classes = finished.outlines[label].classes
        if engine.host.targets.may_be_classified and not classes.labels:
            classes = Classes(tuple(finished.classes(label)))
    numbered = in_columns_of(engine, classes, dataset, "They count as wrong, and are left out of the loss.")
    scores: Scores = {"accuracy": 0.0, "loss": math.inf}
    if len(numbered):
        scores = _scores(engine, label, labelled(numbered, label or 0, collate_fn), len(classes.labels))
    if outputs_are_embeddings(engine.heads, engine.host.targets, engine.runner.device):
        return scores | {"accuracy": None}
    accuracy = scores["accuracy"]
    if isinstance(numbered, Numbered) and accuracy:
        counted = sum(column != engine.host.targets.ignored for column in numbered.targets)
        scores["accuracy"] = accuracy * counted / (counted + len(dataset) - len(numbered))
    return scores


def in_columns_of(engine: Engine, classes: Classes, dataset: Any, consequence: str) -> Any:
    """`dataset` with each label as its column, and without the samples whose label is none of the `classes`."""
    given, targets = labels_of(dataset), engine.host.targets
    if given is None:
        return dataset
    if outputs_are_embeddings(engine.heads, targets, engine.runner.device):
        return Numbered(dataset, in_sorted_order(given)) if isinstance(given[0], str) else dataset
    if not isinstance(given[0], str):
        is_other_loss = targets.need_tensors and targets.criterion is not None and not targets.wants_class_ids
        is_score = has_one_output(engine.heads, engine.plan) and len(classes.labels) < 2
        if is_other_loss or is_score or any(each % 1 for each in given):
            return dataset
        if isinstance(given[0], float) and not targets.need_tensors:
            return dataset
    labels = {each for each in set(given) if spelling(each) != str(targets.ignored)}
    if not classes.labels and None in map(class_id, labels):
        raise InputError("The model's outputs have no names. Give each label as the number of its output.")
    by_number = are_columns(classes, engine.own_classes, labels, in_own_loop=False, is_returning=True)
    columns = {each: class_id(each) if by_number else classes.column(each) for each in labels}
    if unknown := sorted(each for each in labels if columns[each] is None):
        warnings.warn(
            f"The labels {unknown[:10]} are not among the classes {list(classes.labels[:10])}. {consequence}",
            stacklevel=4,
        )
    rows = [at for at, each in enumerate(given) if columns.get(each, 0) is not None]
    return Numbered(Subset(dataset, rows), [columns.get(given[at], targets.ignored) for at in rows])


@torch.no_grad()
def _scores(engine: Engine, label: int | None, dataset: Any, width: int = 0) -> Scores:
    """With no `label`, the router finds each sample's task. A head may have more outputs than the `width` in use."""
    host, device, accuracy = engine.host, engine.runner.device, Accuracy()
    total, weights = 0.0, 0.0
    with private_randomness(device, host.seed, "evaluation"), _running(engine, label) as forward:
        for rows in read(dataset.eval(), torch.arange(len(dataset)), host.batch_sizes[1]):
            batch = host.prepared(to_device(list(rows), device))
            try:
                outputs = forward(batch)
            except Exception as error:
                if is_machine_failure(error) or isinstance(error, InputError):
                    raise
                raise unfit_inputs(batch[0], engine.heads.model, error) from error
            host.targets.require_outputs_for(batch[1], outputs)
            logits = logits_of(outputs)
            is_classified = logits.dim() == 2 and width > 1 and host.targets.are_classes(batch[1])
            accuracy.add(logits[:, :width] if is_classified else logits, batch[1], host.targets)
            if weight := _weight(host.targets, logits, batch):
                is_routed = host.has_own_loss and isinstance(outputs, Tensor)
                loss = nn.functional.nll_loss(outputs, batch[1]) if is_routed else host.loss(batch, outputs, label or 0)
                is_summed = getattr(host.targets.criterion, "reduction", None) == "sum"
                total, weights = total + float(loss.mean()) * (1 if is_summed else weight), weights + weight
    return {"accuracy": accuracy.result(), "loss": total / weights if weights else None}


def _weight(targets: Targets, logits: Tensor, batch: Batch) -> float:
    """What a batch's mean loss was divided by, so that the result does not depend on the batch size."""
    y = targets.aligned(logits, batch[1])[1]
    if targets.kind(y, logits) not in (Kind.CLASSES, Kind.TOKENS):
        return row_count(batch)
    counted, by_class = y[targets.counted(y)], getattr(targets.criterion, "weight", None)
    return float(by_class[counted].sum()) if targets.wants_class_ids and by_class is not None else counted.numel()


@contextmanager
def _running(engine: Engine, label: int | None) -> Iterator[Forward]:
    finished, host = engine.finished, engine.host

    def of_finished(batch: Batch, task: int) -> Nest:
        with finished.network(task) as model:
            return host.forward(batch, task, model)

    def routed(batch: Batch) -> Nest:
        """A task whose model computes its own loss would refuse another task's classes."""
        blind = [batch[0], torch.zeros_like(batch[1]), *batch[2:]] if host.targets.are_classes(batch[1]) else batch
        return finished.routed(batch[0], lambda rows, task: of_finished(take_rows(blind, rows), task))

    if label is None:
        yield routed
    elif label in finished and label not in (engine.protected_task, getattr(engine.task, "label", None)):
        yield lambda batch: of_finished(batch, label)
    else:
        live = engine.heads.copy(label, {}).model.eval()
        yield lambda batch: host.forward(batch, label, live)


class BestEpoch:
    def __init__(self) -> None:
        self.weights: Values = {}
        self._loss, self._epochs_since = math.inf, 0

    def epochs_since(self, loss: float, model: NamedTensors) -> int:
        """Takes an epoch's held-out loss, and returns how many epochs have passed since the lowest."""
        if math.isnan(loss):
            raise DivergedError("The loss on the validation samples is not finite. Check them for NaN.")
        self._epochs_since += 1
        if loss < self._loss:
            self.weights, self._loss, self._epochs_since = model.snapshot(), loss, 0
        return self._epochs_since


class StopEarly(SupervisedPlugin):
    """Stops after `patience` epochs without a lower loss on `dataset`, and ends on the best epoch if the method can."""

    def __init__(self, dataset: Any, patience: int) -> None:
        super().__init__()
        self._dataset, self._patience, self._best, self._epochs = dataset, patience, BestEpoch(), 0

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        engine: Engine = strategy.method._engine
        assert engine.task is not None
        loss = _scores(engine, engine.task.label, self._dataset)["loss"]
        waited = self._best.epochs_since(math.nan if loss is None else loss, engine.task.tensors)
        self._epochs += 1
        if waited >= self._patience or self._epochs == strategy.train_epochs:
            if waited and all(part.can_rewind for part in engine.parts):
                engine.task.tensors.assign(self._best.weights)
            strategy.stop_training()

    def __reduce__(self) -> tuple[Any, ...]:
        return SupervisedPlugin, ()  # A checkpoint has no use for it, and must not hold the samples.
