"""Finished tasks as values: stored weights, and a private copy of the module tree for each."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from avalanche_ext.core.tree import Values, stored_bytes
from avalanche_ext.errors import InputError, UnsafeModelError, refusal_of
from avalanche_ext.inspection.attributes import Attributes
from avalanche_ext.inspection.calling import ModelCall
from avalanche_ext.inspection.capture import embeddings
from avalanche_ext.inspection.classes import Classes, Label
from avalanche_ext.inspection.copies import rewritten_tensors, with_values
from avalanche_ext.inspection.nests import Nest, logits_of, merge, row_count, take_rows, to_device
from avalanche_ext.inspection.tensors import NamedTensors
from avalanche_ext.serving import fingerprints
from avalanche_ext.serving.fingerprints import SAME_MACHINE, Form, made_up
from avalanche_ext.serving.router import Router, described
from avalanche_ext.store.cache import MODELS
from avalanche_ext.store.tasks import Store

MAX_IDLE, MAX_LISTED = 256, 20


class Visit(TypedDict):
    """One finished experience: enough to grow the model's heads again."""

    task: int
    classes: list[int]


class Outline(NamedTuple):
    """A task's model without its weights. It is only ever copied, never run."""

    model: NamedTensors
    inputs: Form
    attributes: Attributes  # those that differ from the first task's, for the file
    name: str | None = None
    classes: Classes = Classes()

    @staticmethod
    def from_tree(model: NamedTensors, tree: dict[str, Any]) -> "Outline":
        return Outline(model, tree["inputs"], tree["attributes"], tree.get("name"), Classes.from_tree(tree))

    def tree(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "attributes": self.attributes, "name": self.name, **self.classes.tree()}


class _Network(NamedTuple):
    task: int | None  # None for the router's
    model: NamedTensors
    rewritten: Values  # what a call may overwrite, to put back afterwards


@dataclass(frozen=True, eq=False, repr=False)
class FinishedTasks:
    """Nothing here refers to the model in training, and each call has a network to itself. So any number of threads
    may predict, also while another trains.
    """

    store: Store
    call: ModelCall
    outlines: dict[int, Outline] = field(default_factory=dict)
    history: list[Visit] = field(default_factory=list)
    attributes: Attributes = field(default_factory=dict)  # the first values of those that some outline changes
    fingerprints: dict[int, Tensor | None] = field(default_factory=dict)  # None where none can be taken
    router: Router | None = None
    labels_used: int = 0  # Numbers under it belonged to tasks that were forgotten, and are not handed out again.
    _idle: list[_Network] = field(default_factory=list, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)
    _verified: set[int] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        if self.router is not None:  # Any batch may need any task.
            self.store.cache.models = len(self.outlines) + MODELS

    def __reduce__(self) -> tuple[Any, ...]:
        return FinishedTasks, tuple(getattr(self, declared.name) for declared in fields(self) if declared.init)

    def __contains__(self, task: object) -> bool:
        return task in self.store

    @property
    def unused_label(self) -> int:
        return max([self.labels_used, *(visit["task"] + 1 for visit in self.history)])

    def label(self, task: object) -> int:
        """The number of a finished task, from its name or its number. The only task needs neither."""
        if task is None and len(self.store.labels) == 1:
            return self.store.labels[0]
        if task is None:
            raise InputError(f"Give the task, since there is not just one. Finished tasks: {self._listed()}.")
        given = task.item() if hasattr(task, "item") and getattr(task, "ndim", 0) == 0 else task
        label = self.named(given) if isinstance(given, str) else given
        if not isinstance(label, Integral | float) or label not in self.store:
            raise InputError(f"Task {given!r} has not been learnt. Finished tasks: {self._listed()}.")
        return int(label)

    def _listed(self) -> str:
        finished = list(map(self.name, sorted(self.store.labels)))
        more = f" and {len(finished) - MAX_LISTED} more" if finished[MAX_LISTED:] else ""
        return f"{finished[:MAX_LISTED]}{more}" if finished else "none"

    def named(self, name: str) -> int | None:
        return next((label for label, outline in self.outlines.items() if outline.name == name), None)

    def name(self, label: int) -> Label:
        """A task as users know it: by its name, if it has one."""
        return getattr(self.outlines.get(label), "name", None) or label

    def names(self) -> list[Label]:
        return list(map(self.name, self.store.labels))

    def classes(self, task: object) -> list[Label]:
        """What each column of a task's logits stands for or, with no task, each column of the routed ones."""
        if task is None and self.router is not None:
            return max(map(self.classes, self.store.labels), key=len)
        outline = self.outlines[label := self.label(task)]
        if outline.classes.labels:
            return list(outline.classes.labels)
        logits = self._logits(made_up(outline.inputs, self.store.device), label)
        return list(range(logits.shape[-1 if logits.dim() < 4 else 1]))

    def shared_classes(self) -> Classes:
        """Under the router, each task's labels begin with those of the tasks before it."""
        every = (outline.classes for outline in self.outlines.values())
        return max(every, key=lambda classes: len(classes.labels), default=Classes())

    def predict(self, x: Nest, task: object) -> Tensor:
        """The logits under one task, or under one task per row. With no task, log-probabilities of all classes."""
        x, device = self._placed(x), self.store.device
        if task is None and (self.router is not None or len(self.store.labels) != 1):
            return self.routed(x, lambda rows, label: self._logits(take_rows(x, rows), label))
        is_per_row = isinstance(task, list | tuple) or getattr(task, "ndim", 0) > 0
        given = np.asarray(task.cpu() if isinstance(task, Tensor) else task, object).flatten() if is_per_row else [task]
        if len(given) == 1:
            return self._logits(x, self.label(given[0]))
        if len(given) != row_count(x) or not len(given):
            raise InputError(f"There are {len(given)} tasks for {row_count(x)} rows. Give one task, or one per row.")
        numbers = {each: self.label(each) for each in set(given)}
        labels = torch.tensor([numbers[each] for each in given])
        rows = {label: (labels == label).nonzero().flatten().to(device) for label in labels.unique().tolist()}
        return merge([self._logits(take_rows(x, own), label) for label, own in rows.items()], list(rows.values()))

    def routed(self, x: Nest, run: Callable[[Tensor, int], Nest]) -> Nest:
        """`run(rows, task)` gives a task's outputs on some of the rows."""
        evidence = self.evidence(x)
        assert self.router is not None
        return self.router.combine(evidence, run)

    def task_probabilities(self, x: Nest) -> Tensor:
        return self.evidence(self._placed(x)).logsumexp(2).exp()

    def _placed(self, x: Nest) -> Nest:
        if hasattr(x, "__array__") and not isinstance(x, Tensor):
            raise InputError(f"The inputs are a {type(x).__name__}. Make them a tensor with torch.as_tensor.")
        return to_device(x, self.store.device)

    def evidence(self, x: Nest) -> Tensor:
        if self.router is None or list(self.router.columns) != self.store.labels:
            raise InputError(
                "An input's task can be found only if every task was learnt with infer_task=True, so give the task. "
                f"Finished tasks: {self._listed()}."
            )
        if not row_count(x):
            raise InputError("The inputs have no rows, so there is no task to find. Give at least one.")
        with torch.autocast(self.store.device.type, enabled=False):
            return self.router.evidence(self.features(x))

    def features(self, x: Nest) -> Tensor:
        """What the router reads."""
        assert self.router is not None
        how = self.router.features

        def embed() -> list[Tensor]:
            with self._borrowed(None) as model:
                return embeddings(model, how["layers"], x, lambda: self.call(model.model, x, self.store.labels[0]))

        return described(how, x, embed)

    def nbytes(self) -> int:
        return stored_bytes(self.tree())

    def tree(self) -> dict[str, Any]:
        """The tensors and coded blocks that predictions are computed from."""
        return {"store": self.store.tree(), "router": self.router and self.router.tree()}

    def whole_tree(self) -> dict[str, Any]:
        """As a state file holds it."""
        tasks = {task: outline.tree() for task, outline in self.outlines.items()}
        rest = {"history": self.history, "tasks": tasks, "attributes": self.attributes, "checks": self.fingerprints}
        return self.tree() | rest | {"labels_used": self.labels_used}

    def _logits(self, x: Nest, task: int) -> Tensor:
        with self.network(task) as model, torch.no_grad():
            logits = logits_of(self.call(model, x, task))
        classes = self.outlines[task].classes.labels  # A head that we cannot resize may have outputs to spare.
        return logits[:, : len(classes)] if classes and logits.dim() == 2 else logits

    @contextmanager
    def network(self, task: int) -> Iterator[nn.Module]:
        """The task's model in evaluation mode, for this caller alone."""
        if task not in self._verified:
            self.verify(task)
        with self._borrowed(task) as model:
            yield model.model

    def copy(self, task: int, values: Mapping[str, Tensor]) -> NamedTensors:
        """A new copy of the task's model, with `values` in place of its own."""
        outline, values = self.outlines[task].model, {**self.store.values(task), **values}
        device = self.store.device
        # A loaded model may have layers that were added after this task.
        unread = {name: torch.zeros_like(outline[name], device=device) for name in outline if name not in values}
        return with_values(outline, {**unread, **values})

    def verify(self, task: int, tolerance: float = SAME_MACHINE) -> None:
        expected = self.fingerprints.get(task)
        # The plain pass is quicker, and it is how earlier versions took their fingerprints.
        if expected is not None and not (
            fingerprints.agree(expected, found := self._fingerprint(task, exact=False), tolerance)
            or fingerprints.agree(expected, self._fingerprint(task), tolerance)
        ):
            raise UnsafeModelError(
                f"Task {task} no longer gives the logits that it gave when it was finished. The model's code, or "
                "something outside the model that it reads, has changed, or a weight that the task shares has moved. "
                "Undo that change."
            ) from (found if isinstance(found, Exception) else None)
        self._verified.add(task)

    def record(self, task: int) -> str | None:
        """Takes the task's fingerprint. If there can be none, it returns the reason."""
        first, reason = self._fingerprint(task), None
        if isinstance(first, Exception):
            reason = f"it cannot run on a made-up input ({first})"
        elif not fingerprints.agree(first, self._fingerprint(task), 0):
            reason = "it gives other logits each time, also in evaluation mode"
        self.fingerprints[task] = first if isinstance(first, Tensor) and reason is None else None
        self._verified.add(task)
        return reason

    def without(self, task: int, store: Store) -> "FinishedTasks":
        outlines, kept = ({t: v for t, v in by.items() if t != task} for by in (self.outlines, self.fingerprints))
        router = self.router and self.router.without(task)
        rest: Any = {"outlines": _without_labels_of(task, outlines, self.router), "fingerprints": kept}
        return replace(self, store=store, router=router, labels_used=self.unused_label, **rest)

    def _fingerprint(self, task: int, exact: bool = True) -> Tensor | Exception:
        """A model or a device that cannot compute in float64 has its fingerprint taken as it is."""
        device = self.store.device
        found: list[Tensor] = []

        def run() -> None:
            x = made_up(self.outlines[task].inputs, device)
            with fingerprints.ExactProducts() if exact else nullcontext():
                outputs = self.call(model.model, x, task)
            found.append(fingerprints.of(logits_of(outputs)))

        with self._borrowed(task) as model, torch.no_grad(), torch.autocast(device.type, enabled=False):
            refusal = refusal_of(run)
        return self._fingerprint(task, exact=False) if refusal and exact else refusal or found[0]

    @contextmanager
    def _borrowed(self, task: int | None) -> Iterator[NamedTensors]:
        with self._lock:
            at = next((index for index, idle in enumerate(self._idle) if idle.task == task), None)
            network = None if at is None else self._idle.pop(at)
        if network is None:
            with torch.inference_mode(False):  # A caller's inference mode must not stay with the network.
                values = self.router.features["values"] if task is None and self.router else {}
                model = self.copy(self.store.labels[0] if task is None else task, values)
                model.model.eval()
                network = _Network(task, model, {n: model[n].detach().clone() for n in rewritten_tensors(model)})
        yield network.model
        network.model.assign(network.rewritten)
        cache = self.store.cache
        with self._lock:
            self._idle.append(network)
            del self._idle[: -min(MAX_IDLE, cache.limit // max(1, cache.model_bytes))]


def _without_labels_of(task: int, outlines: dict[int, Any], router: Router | None) -> dict[int, Outline]:
    """Under the router, later tasks list a task's labels too. Those that no other has learnt lose their names."""
    if router is None:
        return outlines
    others = {column for other, own in router.columns.items() if other != task for column in own["classes"]}
    gone = set(router.columns[task]["classes"]) - others
    return {other: outline._replace(classes=outline.classes.without(gone)) for other, outline in outlines.items()}
