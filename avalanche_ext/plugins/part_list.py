"""A method's parts, checked once and run phase by phase."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from avalanche_ext.core.tree import map_leaves
from avalanche_ext.errors import InputError
from avalanche_ext.parts.part import Part

States = dict[str, dict[str, Any]]
_Kind = TypeVar("_Kind", bound=Part)


class PartList:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts: dict[str, Part] = {}
        for part in parts:
            name = type(part).__name__
            if not isinstance(part, Part):
                raise InputError(f"{part!r} is no Part. Avalanche's plugins go in `plugins`.")
            if name in self._parts:
                raise InputError(f"The method has a {name} already. Set that one through the method's arguments.")
            for needed in vars(part).values():
                if isinstance(needed, Part) and not any(needed is earlier for earlier in self):
                    raise InputError(f"{name} reads a {type(needed).__name__}, which must come before it in the list.")
            self._parts[name] = part
            vars(part).setdefault("state", {})
            part.release()
        self._blank = self.states()
        self._phases: dict[str, list[Callable[..., Any]]] = {}

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts.values())

    def find(self, kind: type[_Kind]) -> _Kind:
        return next(part for part in self if isinstance(part, kind))

    def acting_in(self, phase: Callable[..., Any]) -> list[Callable[..., Any]]:
        """The parts' own versions of a method of `Part`."""
        name = phase.__name__
        if name not in self._phases:
            self._phases[name] = [getattr(part, name) for part in self if getattr(type(part), name) is not phase]
        return self._phases[name]

    def run(self, phase: Callable[..., Any], *arguments: object) -> None:
        for act in self.acting_in(phase):
            act(*arguments)

    def states(self) -> States:
        """A snapshot, which shares the tensors."""
        return {name: map_leaves(part.state) for name, part in self._parts.items() if part.state}

    def restore(self, states: States) -> None:
        """A part that `states` lacks starts blank."""
        for name, part in self._parts.items():
            part.state = map_leaves(states.get(name, self._blank.get(name, {})))
