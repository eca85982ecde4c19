"""`--tune`: Optuna draws each row's trials from its ranges, and the best on validation data wins.

Trials come in rounds whose sizes do not depend on the number of workers, and the sampler is seeded. So the same job
asks for the same trials again, and resumes because their runs are finished already.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import optuna

from avalanche_ext.experiments.ranges import Choices, Range, Space, space_of
from avalanche_ext.experiments.results import Record, is_finished
from avalanche_ext.experiments.settings import Job, Run

SEEDS_FOR_THE_MLP = 3
RANDOM_TRIALS, MIN_ROUND = 6, 3  # After the random ones, each round learns from all before it.
DRAWS_FOR_A_NEW_TRIAL = 200

Settings = dict[str, Any]
Planner = Callable[[dict[str, Settings]], list[Run]]  # gives the job's runs, under these settings by label


@dataclass
class Trial:
    settings: Settings
    drawn: optuna.Trial
    accuracies: list[float] = field(default_factory=list)  # by seed; none if a run failed


class Search:
    """One row's trials. The first has the protocol's own settings, unless they lie outside the user's ranges."""

    def __init__(self, run: Run, space: Space) -> None:
        self.trials: list[Trial] = []
        self._space, self._optimizer = space, run.optimizer
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=0)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        current, ranges = run.model_dump() | run.arguments, space.under(run.optimizer)
        is_allowed = all(key in current and (key not in space.given or current[key] in ranges[key]) for key in ranges)
        self._own = {key: current[key] for key in ranges} if is_allowed else None

    def ask(self) -> Trial | None:
        """None once the ranges hold no new settings."""
        for _ in range(DRAWS_FOR_A_NEW_TRIAL):
            own = None if self.trials else self._own
            if own is not None:
                self._study.enqueue_trial(self._as_parameters(own))
            drawn = self._study.ask()
            settings = self._draw(drawn) | (own or {})
            if all(settings != trial.settings for trial in self.trials):
                self.trials.append(Trial(settings, drawn))
                return self.trials[-1]
            self._study.tell(drawn, state=optuna.trial.TrialState.PRUNED)
        return None

    def tell(self, trial: Trial, records: Sequence[Record]) -> None:
        trial.accuracies = [record["acc"] for record in records] if all(map(is_finished, records)) else []
        self._study.tell(trial.drawn, fmean(trial.accuracies or [0]))

    def winner(self) -> Settings | None:
        """The protocol's own settings stay unless the best trial's lead, paired by seed, exceeds its standard error."""
        finished = [trial for trial in self.trials if trial.accuracies]
        if not finished:
            return None
        best, first = max(finished, key=lambda trial: fmean(trial.accuracies)), finished[0]
        leads = [high - low for high, low in zip(best.accuracies, first.accuracies, strict=True)]
        error = stdev(leads) / math.sqrt(len(leads)) if len(leads) > 1 else 0
        return first.settings if first.settings == self._own and fmean(leads) <= error + 1e-9 else best.settings

    def described(self, settings: Settings) -> str:
        """Each value, with the range that it came from."""
        ranges = self._space.under(settings.get("optimizer", self._optimizer))
        return ", ".join(
            f"{key}={value} (of {ranges[key]})" for key, value in settings.items() if ranges[key].values[1:]
        )

    def at_edge(self, settings: Settings) -> list[str]:
        ranges = self._space.under(settings.get("optimizer", self._optimizer))
        return [key for key, value in settings.items() if ranges[key].is_edge(value)]

    def _draw(self, drawn: optuna.Trial) -> Settings:
        optimizers = self._space.under(self._optimizer).get("optimizer")
        optimizer = _drawn(drawn, "optimizer", optimizers) if optimizers else self._optimizer
        return {k: _drawn(drawn, self._name(k, optimizer), each) for k, each in self._space.under(optimizer).items()}

    def _as_parameters(self, settings: Settings) -> Settings:
        return {
            self._name(key, self._optimizer): each.values.index(value) if isinstance(each, Choices) else value
            for key, each in self._space.under(self._optimizer).items()
            if (value := settings[key]) in each
        }

    def _name(self, key: str, optimizer: str) -> str:
        return key if None in self._space.ranges[key] else f"{key} under {optimizer}"


def _drawn(trial: optuna.Trial, name: str, each: Range) -> Any:
    if isinstance(each, Choices):  # By position, since Optuna takes no list as a choice.
        return each.values[trial.suggest_categorical(name, range(len(each.values)))]
    if each.is_whole:
        return trial.suggest_int(name, int(each.low), int(each.high), log=each.is_logarithmic)
    return each.rounded(trial.suggest_float(name, each.low, each.high, log=each.is_logarithmic))


def searched(job: Job, plan: Planner, run_all: Callable[[list[Run]], list[Record]]) -> dict[str, Search]:
    """By label, the finished search of each row that has more than one setting to try."""
    assert job.tune is not None
    untuned = plan({})
    is_cheap = all(run.model == "mlp" for run in untuned)
    seeds = list(dict.fromkeys(job.seeds))[: job.tune_seeds or (SEEDS_FOR_THE_MLP if is_cheap else 1)]
    on_validation = {"split": "validation", "first_tasks": job.tune_tasks, "evaluate": "learnt"}
    spaces = {run.label: (run, space_of(job, run)) for run in untuned}
    searches = {label: Search(run, space) for label, (run, space) in spaces.items() if space.varies(run.optimizer)}
    open_searches, done = dict(searches), 0
    while done < job.tune and open_searches:
        size = min(job.tune - done, max(MIN_ROUND, done // 4) if done else RANDOM_TRIALS)
        pending: list[tuple[Search, Trial, list[Run]]] = []
        for _ in range(size):
            asked = {label: trial for label, search in open_searches.items() if (trial := search.ask())}
            open_searches = {label: searches[label] for label in asked}
            planned = [
                run for run in plan({label: trial.settings for label, trial in asked.items()}) if run.seed in seeds
            ]
            for label, trial in asked.items():
                runs = [run.model_copy(update=on_validation) for run in planned if run.label == label]
                pending.append((searches[label], trial, runs))
        records = iter(run_all([run for *_, runs in pending for run in runs]))
        for search, trial, runs in pending:
            search.tell(trial, [next(records) for _ in runs])
        done += size
    return searches
