"""Runs that differ only in their seeds make one row, and rows are compared seed by seed."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from avalanche_ext.errors import InputError
from avalanche_ext.experiments.planning import marks
from avalanche_ext.experiments.results import SAME_DATA, Record, is_finished


@dataclass
class Group:
    """One strategy's runs on one benchmark and protocol, which differ only in their seeds."""

    benchmark: str
    protocol: str
    strategy: str
    own_name: str | None = None  # what the user wants the row to be called
    runs: dict[int, Record] = field(default_factory=dict)
    finished: dict[int, Record] = field(default_factory=dict)

    @property
    def first_run(self) -> Record:
        """It stands for all in what they share."""
        return next(iter(self.runs.values()))

    def values(self, key: str) -> list[float]:
        return [run[key] for run in self.finished.values() if run.get(key) is not None]


def stream_name(record: Record) -> str:
    """A user's own files go by their name."""
    name, scenario = str(record.get("data_name", record["benchmark"])), record["settings"].get("scenario")
    return f"{name} ({scenario})" if scenario else name


def group_runs(records: Sequence[Record], own_names: Mapping[str, str] | None = None) -> list[Group]:
    groups: dict[tuple[str, str, str], Group] = {}
    for record in records:
        key = (stream_name(record), str(record["settings"].get("protocol", "")), record["strategy"])
        group = groups.setdefault(key, Group(*key, (own_names or {}).get(record["strategy"])))
        if is_finished(record) and group.finished:
            _require_same_settings(group, record)
        earlier = group.finished.get(record["seed"])
        if earlier is None:
            group.runs[record["seed"]] = record
            group.finished |= {record["seed"]: record} if is_finished(record) else {}
        elif is_finished(record) and earlier["accuracy_matrix"] != record["accuracy_matrix"]:
            raise InputError(
                f"{key[2]} on {key[0]} has two different results for seed {record['seed']}. Leave one out."
            )
    return list(groups.values())


def _require_same_settings(group: Group, record: Record) -> None:
    ours, theirs = next(iter(group.finished.values()))["settings"], record["settings"]
    for key in sorted((ours.keys() | theirs.keys()) - {"seed", "threads", "device"}):
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"Cannot average {group.strategy} on {group.benchmark}: the runs' protocols differ in {key} "
                f"({json.dumps(ours.get(key))} and {json.dumps(theirs.get(key))}). Report them separately."
            )


def paired_difference(group: Group, reference: Group) -> tuple[float, float | None] | None:
    """The mean ACC difference over the seeds and data that both ran on, and half its 95% t interval."""
    from scipy.stats import t

    pairs = [(run, reference.finished[seed]) for seed, run in group.finished.items() if seed in reference.finished]
    same = [(a, b) for a, b in pairs if all(a["settings"].get(key) == b["settings"].get(key) for key in SAME_DATA)]
    differences = [a["acc"] - b["acc"] for a, b in same if None not in (a["acc"], b["acc"])]
    if not differences or group is reference:
        return None
    count = len(differences)
    return fmean(differences), t.ppf(0.975, count - 1) * stdev(differences) / math.sqrt(count) if count > 1 else None


def differences(groups: Sequence[Group], reference: str | None) -> list[tuple[float, float | None] | None]:
    by_protocol = {(g.benchmark, g.protocol): g for g in groups if g.strategy == reference}
    pairs = ((group, by_protocol.get((group.benchmark, group.protocol))) for group in groups)
    return [None if other is None else paired_difference(group, other) for group, other in pairs]


def unequal_conditions(groups: Sequence[Group]) -> list[str]:
    """The settings of the data and the backbone in which rows of one stream differ, without their names saying so."""
    values: dict[tuple[str, str, str], set[str]] = {}
    for group in groups:
        named = set(marks(group.strategy))
        for run, key in itertools.product(group.finished.values(), {*SAME_DATA, "model", "image_size"} - named):
            value = json.dumps(run["settings"].get(key), sort_keys=True)
            values.setdefault((group.benchmark, group.protocol, key), set()).add(value)
    return sorted({key for (_, _, key), found in values.items() if len(found) > 1})
