"""A task's classes. Whatever passes from one task to another is matched here, by label and never by column."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from avalanche_ext.errors import InputError
from avalanche_ext.inspection.nests import ABSENT_CLASS, widen

MAX_CLASS_ID = 2**20

Label = int | str  # of a task or of a class, as users give it


class TargetForm(StrEnum):
    IDS = "ids"  # a column per sample
    SOFT = "soft"  # a probability per column
    OTHER = "other"  # no classes, but such as tokens or real numbers


def spelling(label: Label) -> str:
    """3, "3" and "3.0" are one class, and so are both of Unicode's spellings of an accent."""
    text = unicodedata.normalize("NFC", label) if isinstance(label, str) else str(int(label))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def class_id(label: Label) -> int | None:
    """The number under which a stream knows this label, if there is one."""
    text = spelling(label)
    return int(text) if text.isdecimal() and text == str(int(text)) and int(text) <= MAX_CLASS_ID else None


@dataclass(frozen=True)
class Classes:
    labels: tuple[Label, ...] = ()  # by column. With none, as in a stream, each column's label is its number.
    names: tuple[str, ...] = ()  # what the model itself calls them, where the labels are only its columns' numbers
    form: TargetForm = TargetForm.IDS

    @staticmethod
    def from_tree(tree: dict[str, Any]) -> "Classes":
        """Files before format 4 have at most the labels."""
        labels, names = (tuple(tree.get(key) or ()) for key in ("classes", "names"))
        return Classes(labels, names, TargetForm(tree.get("targets", TargetForm.IDS)))

    def tree(self) -> dict[str, Any]:
        return {"classes": list(self.labels) or None, "names": list(self.names) or None, "targets": self.form.value}

    def column(self, label: Label) -> int | None:
        return self._columns.get(spelling(label)) if self.labels else class_id(label)

    def extended(self, labels: Iterable[Label]) -> Self:
        """With a further column for each new label, in sorted order."""
        new = {spelling(label): label for label in sorted(set(labels)) if spelling(label) not in self._columns}
        return replace(self, labels=(*self.labels, *new.values()))

    def without(self, columns: Collection[int]) -> Self:
        """These columns stay, but no longer say what they stood for. A column's own number says nothing."""
        gone = {at: f"(forgotten {at})" for at in columns if at < len(self.labels) and self.labels[at] != at}
        return replace(self, labels=tuple(gone.get(at, label) for at, label in enumerate(self.labels)))

    @property
    def titles(self) -> list[str]:
        """What a model's config should call the columns."""
        return [*self.names, *map(str, self.labels[len(self.names) :])]

    @property
    def are_numbered(self) -> bool:
        """Whether each label is the number of its column."""
        return all(class_id(label) == column for column, label in enumerate(self.labels))

    def ids(self, y: Tensor) -> Tensor:
        """Each sample's column. For a soft label, that is its likeliest."""
        return y.argmax(1) if self.form == TargetForm.SOFT else y

    def are_aligned_with(self, other: "Classes") -> bool:
        """Whether a column means the same to both. Columns that are no classes have nothing else to go by."""
        is_same = self.labels == other.labels or (self.are_numbered and other.are_numbered)
        return is_same or TargetForm.OTHER in (self.form, other.form)

    def shared_with(self, other: "Classes", width: int, other_width: int) -> tuple[list[int], list[int]]:
        """The columns, here and there, of the classes that both have. The widths are those of the two heads."""
        if self.are_aligned_with(other):
            both = list(range(min(len(self.labels) or width, len(other.labels) or other_width)))
            return both, both
        found: dict[int, int] = {}
        for column, label in (*enumerate(self.labels or range(width)), *enumerate(self.names)):
            if (theirs := other.column(label)) is not None and column < width and theirs < other_width:
                found[column] = theirs
        return list(found), list(found.values())

    def logits_from(self, other: "Classes", logits: Tensor, width: int) -> Tensor:
        """Another task's logits, in these columns. A class that it lacks is absent."""
        own, theirs = self.shared_with(other, width, logits.shape[1])
        moved = logits.new_full((len(logits), width), ABSENT_CLASS)
        moved[:, own] = logits[:, theirs]
        return moved

    def targets_from(self, other: "Classes", y: Tensor, width: int) -> Tensor:
        """Another task's class ids, as these columns. One that is missing here becomes -1."""
        columns = dict(zip(*reversed(self.shared_with(other, width, int(y.max()) + 1)), strict=True))
        return y.new_tensor([columns.get(theirs, -1) for theirs in y.tolist()])

    def for_stream(self, logits: Tensor, y: Tensor) -> Tensor:
        """The logits as a stream reads them: class 3 in column 3. Labels that are no such numbers follow at the end,
        unless nothing has to move. Then a stream's ids can only mean their columns.
        """
        ids, largest = list(map(class_id, self.labels)), int(y.max())
        if largest > MAX_CLASS_ID:
            raise InputError(f"eval takes classes up to {MAX_CLASS_ID:,}, not {largest}. Use predict() with classes().")
        if all(each in (column, None) for column, each in enumerate(ids)):
            return widen(logits[:, : len(ids)], largest + 1)
        free = itertools.count(1 + max(largest, *(each or 0 for each in ids)))
        places = [next(free) if each is None else each for each in ids]
        moved = logits.new_full((len(logits), next(free)), ABSENT_CLASS)
        moved[:, places] = logits[:, : len(ids)]
        return moved

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {spelling(label): column for each in (self.names, self.labels) for column, label in enumerate(each)}
