"""Collects how the task in progress is to be stored."""

from dataclasses import replace

from torch import Tensor

from avalanche_ext.core import rounding
from avalanche_ext.core.batched import equal_names
from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.attributes import Attributes
from avalanche_ext.inspection.tensors import NamedTensors, copy_of
from avalanche_ext.serving.finished import FinishedTasks, Outline, Visit
from avalanche_ext.serving.router import Router
from avalanche_ext.store.encodings import (
    Anchor,
    Anchored,
    Encoding,
    Exact,
    Masked,
    Rounded,
    Shared,
    Sum,
    rounded,
    unmasked,
)
from avalanche_ext.store.tasks import Encodings, Store


class Draft:
    """The finished tasks as they will be once this task has succeeded. Until then, predictions see nothing of it."""

    def __init__(self, finished: FinishedTasks, label: int, initial: Values) -> None:
        self._finished, self._label, self._initial = finished, label, initial
        self._encodings: dict[str, Encoding] = {}
        self._shared, self._masks = dict(self.store.shared), self.store.masks
        self._mask_bases: dict[str, Exact | None] = {}
        self._anchors: dict[str, Anchor] = {}

    @property
    def finished(self) -> FinishedTasks:
        return self._finished

    @property
    def store(self) -> Store:
        return self._finished.store

    def keep(self, name: str, encoding: Encoding) -> None:
        self._encodings[name] = encoding

    def keep_shared(self, name: str, value: Tensor, plus: Rounded | Exact | None = None) -> None:
        """Makes `value` the weight that every task reads. This task adds `plus` to it."""
        self._shared[name] = value
        self._encodings[name] = Shared(name) if plus is None else Sum(plus, Shared(name))

    def keep_on_grid(self, name: str, value: Tensor, step: float) -> None:
        encoding = rounded(None, value, rounding.pack(value.cpu(), step), None)
        earlier = (unmasked(kept[name]) for kept in self.store.tasks.values() if name in kept)
        same = (each for each in earlier if isinstance(each, Rounded) and vars(each) == vars(encoding))
        self._encodings[name] = next(same, encoding)

    def keep_masks(self, masks: Values, fall_back: bool) -> int:
        self._masks = self.store.masks.with_task(self._label, masks)
        self._mask_bases = {name: Exact(self._initial[name]) if fall_back else None for name in masks}
        return self._masks.nbytes() - self.store.masks.nbytes()

    def keep_anchor(self, name: str, anchor: Anchor) -> None:
        """Whatever later tasks do to this tensor, the task reads the same outputs along the anchor's directions."""
        self._anchors[name] = anchor

    def keep_router(self, router: Router) -> None:
        self._finished = replace(self._finished, router=router)

    def revise(self, task: int, encodings: Encodings) -> None:
        """Replaces some of an earlier task's tensors on purpose, so its recorded logits no longer count."""
        fingerprints = {other: kept for other, kept in self._finished.fingerprints.items() if other != task}
        self._finished = replace(self._finished, store=self.store.revised(task, encodings), fingerprints=fingerprints)

    def encoded(self, tensors: NamedTensors) -> Store:
        """The store with this task in it. A tensor that no part has mentioned is copied from `tensors`."""
        exact = self._exact({name: tensors[name] for name in tensors if name not in self._encodings})
        encodings = {name: self._encodings.get(name) or exact[name] for name in tensors}
        encodings |= {name: Masked(encodings[name], base, self._label, name) for name, base in self._mask_bases.items()}
        encodings |= {name: Anchored(encodings[name], *anchor) for name, anchor in self._anchors.items()}
        return self.store.with_task(self._label, encodings, self._shared, self._masks)

    def add_task(self, store: Store, outline: Outline, visit: Visit, as_built: Attributes, others_moved: bool) -> None:
        """The engine calls this once all parts have encoded. `as_built` has the model's first attributes."""
        before, first = self._finished, dict(self._finished.attributes)
        for name in outline.attributes.keys() & as_built.keys():
            changed = {key: value for key, value in as_built[name].items() if key in outline.attributes[name]}
            first[name] = first.get(name, {}) | changed
        checks = before.fingerprints.items()  # None marks a task that can have none, however its weights move.
        self._finished = replace(
            before,
            store=store,
            outlines={**before.outlines, self._label: outline},
            history=[*before.history, visit],
            attributes=first,
            fingerprints={t: kept for t, kept in checks if t != self._label and (kept is None or not others_moved)},
        )

    def _exact(self, values: Values) -> dict[str, Exact]:
        """A tensor that equals the initial one or the previous task's is not stored again."""
        latest = self.store.tasks[self.store.labels[-1]] if self.store.tasks else {}
        previous = {name: encoding for name, encoding in latest.items() if isinstance(encoding, Exact)}
        exact = {}
        for name in equal_names(values, self._initial):
            is_previous = name in previous and previous[name].value is self._initial[name]
            exact[name] = previous[name] if is_previous else Exact(self._initial[name])
        others = {name: encoding.value for name, encoding in previous.items() if name not in exact}
        exact |= {name: previous[name] for name in equal_names(values, others)}
        return {name: exact.get(name) or Exact(copy_of(value)) for name, value in values.items()}
