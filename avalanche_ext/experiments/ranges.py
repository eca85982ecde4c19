"""What `--tune` may try for a row: the optimizer's ranges, then those of the class, then the user's."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from avalanche_ext.errors import InputError, require, unknown
from avalanche_ext.experiments.config_files import parse_value
from avalanche_ext.experiments.planning import marks, require_taker, takes
from avalanche_ext.experiments.settings import Job, Run

OPTIMIZER_RANGES = {
    "optimizer": ["adam", "sgd"],
    "lr": {"adam": "1e-4..1e-2", "sgd": "0.003..0.1"},
    "momentum": {"adam": 0, "sgd": 0.9},
}
OPTIMIZERS = ("adam", "adamw", "sgd")
EDGE = 0.05  # of a range, at either end


@dataclass(frozen=True)
class Interval:
    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def is_logarithmic(self) -> bool:
        return 0 < 10 * self.low <= self.high

    @property
    def values(self) -> tuple[Any, ...]:
        """Those to check before any training."""
        return self.low, self.high

    def __contains__(self, value: Any) -> bool:
        return type(value) in ((int,) if self.is_whole else (int, float)) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"

    def rounded(self, value: float) -> float:
        """To about a fiftieth of the range, so that a person can type it."""
        size = value if self.is_logarithmic else self.high - self.low
        return min(max(round(value, 1 - math.floor(math.log10(size))), self.low), self.high)

    def is_edge(self, value: Any) -> bool:
        if value not in self:
            return True
        low, at, high = (math.log(each) if self.is_logarithmic else each for each in (self.low, value, self.high))
        return not EDGE < (at - low) / (high - low) < 1 - EDGE


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def __str__(self) -> str:
        return " or ".join(map(str, self.values))

    def is_edge(self, value: Any) -> bool:
        are_numbers = all(type(each) in (int, float) for each in (value, *self.values))
        return are_numbers and len(self.values) > 2 and not min(self.values) < value < max(self.values)


Range = Interval | Choices


@dataclass(frozen=True)
class Space:
    """One row's ranges by setting, and then by optimizer. Under None stands a range that holds for all."""

    ranges: dict[str, dict[str | None, Range]]
    given: set[str]  # the settings whose range is the user's

    def under(self, optimizer: str) -> dict[str, Range]:
        keys = (None, optimizer, optimizer.removesuffix("w"))
        found = {name: [each[key] for key in keys if key in each] for name, each in self.ranges.items()}
        return {name: ranges[0] for name, ranges in found.items() if ranges}

    def varies(self, optimizer: str) -> bool:
        return any(len(each.values) > 1 for each in self.under(optimizer).values())

    def samples(self, optimizer: str) -> list[dict[str, Any]]:
        """Settings that between them hold every listed value, and both ends of every interval."""
        ranges = self.under(optimizer)
        count = max((len(each.values) for each in ranges.values()), default=1)
        return [{name: each.values[at % len(each.values)] for name, each in ranges.items()} for at in range(count)]


def check_search(job: Job, runs: list[Run]) -> None:
    if job.search and not job.tune:
        raise InputError("`search` gives ranges to draw from. Add --tune with the number of trials.")
    methods = {run.label.partition("@")[0]: run.method for run in runs}
    for key, ranges in job.search.items():
        if key not in methods and key in {*job.set, *job.sweep}:
            raise InputError(f"{key} has a range to search, and also a value to use. Leave one of them out.")
        if key not in methods and isinstance(ranges, dict) and not set(ranges) <= set(OPTIMIZERS):
            raise unknown("strategy in `search`:", key, methods)
        require(key not in methods or isinstance(ranges, dict), f"search.{key}", ranges, "ranges by setting")
        for name in ranges if key in methods else [key]:
            require_taker(name, {key: methods[key]} if key in methods else methods)
    for run in runs if job.tune else ():
        space_of(job, run)


def space_of(job: Job, run: Run) -> Space:
    """A setting that the user has fixed is not searched."""
    method = run.method
    given = {key: ranges for key, ranges in job.search.items() if not _names_a_strategy(job, key)}
    given = {key: ranges for key, ranges in given.items() if takes(method, key)}
    given |= job.search.get(run.label.partition("@")[0], {})
    declared = {} if method.search is None else OPTIMIZER_RANGES | method.search
    for key in declared:
        require_taker(key, {f"{method.title}.search": method})
    fixed = {*job.given, *marks(run.label), *method.fixed}
    return Space(
        {
            key: _by_optimizer(key, each)
            for key, each in (declared | dict(sorted(given.items()))).items()
            if key not in fixed
        },
        {*given},
    )


def _names_a_strategy(job: Job, key: str) -> bool:
    return any(key == strategy.partition("@")[0] for strategy in job.strategies)


def _by_optimizer(key: str, written: Any) -> dict[str | None, Range]:
    if not isinstance(written, Mapping):
        return {None: _parsed(key, written)}
    is_valid = key != "optimizer" and bool(written) and set(written) <= set(OPTIMIZERS)
    require(is_valid, f"The range of {key}", written, "LOW..HIGH, a list, or one of those for each optimizer")
    return {optimizer: _parsed(key, each) for optimizer, each in written.items()}


def _parsed(key: str, written: Any) -> Range:
    name, values = f"The range of {key}", tuple(written) if isinstance(written, list | tuple) else (written,)
    require(bool(values), name, written, "LOW..HIGH, or a list of values")
    if isinstance(written, tuple) and len(written) == 2 and all(type(end) in (int, float) for end in written):
        values = (f"{written[0]}..{written[1]}",)
    if len(values) > 1 or not isinstance(values[0], str) or not re.search(r"\.\.|^[\d.e-]*\d(-|:| to )\d", values[0]):
        return Choices(values)
    low, high = map(parse_value, values[0].partition("..")[::2])
    are_numbers = all(type(end) in (int, float) for end in (low, high)) and "..." not in values[0]
    require(are_numbers and low < high, name, values[0], "LOW..HIGH, with the smaller number first")
    if (interval := Interval(low, high)).is_whole and high - low == 1:
        raise InputError(f"{name} holds only two whole numbers. Write {low}.0..{high}.0, or list both: {low},{high}")
    return interval
