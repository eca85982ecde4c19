"""Which trials `--tune` runs on validation data, and which of them wins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean, stdev
from typing import Any

from avalanche_ext.experiments.planning import plan_runs, trials
from avalanche_ext.experiments.results import Record, is_finished
from avalanche_ext.experiments.settings import Job, Run

SEEDS_FOR_THE_MLP = 3


@dataclass(frozen=True)
class Trial:
    """One strategy under one of its searched settings, with a run for each seed."""

    label: str
    settings: dict[str, Any]
    runs: list[Run]
    is_default: bool  # The protocol has these settings already.


def plan_trials(job: Job) -> list[Trial]:
    """A strategy gets no trials if the user's own settings leave nothing to choose."""
    assert job.tune is not None
    untuned = plan_runs(job)
    is_cheap = all(run.model == "mlp" for run in untuned)
    seeds = list(dict.fromkeys(job.seeds))[: job.tune_seeds or (SEEDS_FOR_THE_MLP if is_cheap else 1)]
    on_validation = {"split": "validation", "first_tasks": job.tune_tasks}
    searches = {run.label: trials(run, job.tune) for run in untuned}
    distinct: dict[str, list[Trial]] = {label: [] for label in searches}
    for row in zip_longest(*searches.values()):
        chosen = {label: asked for label, asked in zip(searches, row, strict=True) if asked is not None}
        every = [run for run in plan_runs(job, chosen) if run.seed in seeds]
        for label, asked in chosen.items():
            runs = [run for run in every if run.label == label]
            settings = _as_run(asked, runs[0])
            if settings is not None and all(settings != trial.settings for trial in distinct[label]):
                is_default = all(run in untuned for run in runs)
                validated = [run.model_copy(update=on_validation) for run in runs]
                distinct[label].append(Trial(label, settings, validated, is_default))
    choices = [found[: job.tune] for found in distinct.values() if len(found) > 1]
    return [trial for row in zip_longest(*choices) for trial in row if trial is not None]


def _as_run(asked: dict[str, Any], run: Run) -> dict[str, Any] | None:
    """A trial's settings once the user's own have overridden them, or None if its rate is for another optimizer."""
    used = run.model_dump() | run.options
    if (run.optimizer == "sgd") != (asked.get("optimizer", run.optimizer) == "sgd") and run.lr == asked.get("lr"):
        return None
    return {key: used[key] for key in asked} | ({} if run.optimizer == "sgd" else {"momentum": 0})


def winners(planned: Sequence[Trial], records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """By label, the settings with the best mean ACC. `records` are those of all the trials' runs, in order.

    A trial that is level with the best is preferred to it if it is the default, or comes earlier in the search.
    """
    remaining = iter(records)
    scored: dict[str, list[tuple[Trial, list[float]]]] = {}
    for trial in planned:
        own = [next(remaining) for _ in trial.runs]
        if all(map(is_finished, own)):
            scored.setdefault(trial.label, []).append((trial, [record["acc"] for record in own]))
    found = {}
    for label, candidates in scored.items():
        best = max((accuracies for _, accuracies in candidates), key=fmean)
        level = [trial for trial, accuracies in candidates if _is_level(accuracies, best)]
        found[label] = max(level, key=lambda trial: trial.is_default).settings
    return found


def _is_level(accuracies: list[float], best: list[float]) -> bool:
    """Whether the best trial's lead, paired by seed, is within its standard error."""
    leads = [high - low for high, low in zip(best, accuracies, strict=True)]
    error = stdev(leads) / math.sqrt(len(leads)) if len(leads) > 1 else 0
    return fmean(leads) <= error + 1e-9
