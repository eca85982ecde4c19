"""`protect`: what a trained model knows becomes a task that took no step. Later updates train that task further."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from avalanche_ext.datasets.unlabelled import without_targets
from avalanche_ext.engine.attempt import Naming
from avalanche_ext.engine.engine import Engine
from avalanche_ext.errors import InputError
from avalanche_ext.hosts import own_loop
from avalanche_ext.hosts.new_task import as_experience


def protect(strategy: Any, dataset: Any, collate_fn: Callable[..., Any] | None) -> None:
    engine: Engine = strategy.method._between_tasks(strategy, "protect")
    label = _label_to_protect(engine, type(strategy).__name__)
    outline = engine.finished.outlines.get(label)
    naming = Naming(None, engine.own_classes) if outline is None else Naming(outline.name, outline.classes)
    inputs = without_targets(dataset, label, collate_fn, engine.runner.call.reads_labels)
    experience = as_experience(engine, inputs, label, naming)
    experience.protects = True
    with keeping_modes(engine.heads.model), own_loop.learning(strategy, experience, steps=0):
        pass


def _label_to_protect(engine: Engine, method: str) -> int:
    if engine.imitation is None:
        raise InputError(
            f"{method} gives each task weights of its own, so it cannot protect one model. Use STIL or GPM."
        )
    if engine.infers_task:
        raise InputError("A protected model needs no router. Build the strategy without infer_task.")
    if engine.heads.multi_heads:
        raise InputError("A protected model has one head. Give the strategy a model without a MultiHeadClassifier.")
    labels = engine.finished.store.labels
    if len(labels) > 1:
        raise InputError(
            f"This strategy has {len(labels)} tasks, and protect() is for one model. Build a new strategy on "
            "export(task), and protect that."
        )
    return labels[0] if labels else engine.finished.unused_label


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """A model that came in evaluation mode leaves in it, or its next call would move its statistics."""
    was_training, modes = model.training, {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        model.train(was_training)
        for module, mode in modes.items():
            module.training = mode
