"""The main job: check, tune, run, and write the results."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from filelock import FileLock, Timeout

from avalanche_ext.errors import InputError
from avalanche_ext.evaluation import ContinualMetrics, scores
from avalanche_ext.evaluation.transfer import Transfer, trains_separate_networks, transfer_of
from avalanche_ext.experiments import building, catalog, figures, outputs, results, run_data, tables, tracking
from avalanche_ext.experiments.executors import execute_all, workers
from avalanche_ext.experiments.groups import group_runs
from avalanche_ext.experiments.own_code import code_checksum
from avalanche_ext.experiments.planning import plan_runs, plan_separate_networks
from avalanche_ext.experiments.ranges import space_of
from avalanche_ext.experiments.results import Record
from avalanche_ext.experiments.runner import finished_record
from avalanche_ext.experiments.settings import Job, Run
from avalanche_ext.experiments.slurm import asks_for_gpus
from avalanche_ext.inspection.nests import checksum, tensors_in

RESULT_FILES = RESULTS, TUNING, SEPARATE = "results.json", "tuning.json", "separate.json"
# A job works these out anew for each run that it reuses.
_ADDED_BY_THE_JOB = ("tuned", "trials", "at_edge", "separate_accuracies")

Tuned = dict[str, dict[str, Any]]  # settings by label


class Checked(NamedTuple):
    identify: Callable[[Run], dict[str, str]]  # gives the checksums under which a run is stored and reused
    need_separate_networks: set[str]  # the labels of the rows whose FWT is measured against them


def compare(job: Job, command: str, again: bool = False) -> bool:
    """Returns whether every run finished."""
    job = _with_device(job)
    if job.wandb is not None:
        tracking.require_login(job.wandb, job.folder)
    checked = _check(_runs_to_check(job), on_slurm=job.slurm is not None)
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(job.folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another sweep is writing to {job.folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {job.folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        _claim(job.folder, again)
        records, config = _records(job, checked, command), job.model_dump()
        if kept := results.write_results(job.folder / RESULTS, records, command, config=config):
            _say(f"The earlier results had other settings, and are kept as {kept}.")
        outputs.write_own_text(job.folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        print(tables.for_terminal(records))
        groups = group_runs(records)
        pictures = figures.draw_all(groups, job.folder, ["png"])
        if job.wandb is not None:
            tracking.log_comparison(job.wandb, job.folder, groups, pictures)
    _say(f"Results, figures and config.yaml are in {job.folder}.")
    return all(map(results.is_finished, records))


def _records(job: Job, checked: Checked, command: str) -> list[Record]:
    best, notes = _tune(job, checked, command) if job.tune else ({}, {})
    if unlisted := _unlisted_separate_networks(job, checked, best):
        _say("For FWT, the job also trains a separate network for each task. `--evaluate learnt` leaves that out.")
    separate = _run_all(job, unlisted, checked, None, _earlier(job.folder / SEPARATE))
    if separate:
        results.write_results(job.folder / SEPARATE, separate, command)
    known = dict(zip(map(_pairing, unlisted), separate, strict=True))
    records = _run_all(job, plan_runs(job, best), checked, job.wandb, _earlier(job.folder / RESULTS), known)
    return [record | notes.get(record["strategy"], {}) for record in results.with_fwt_vs_one(records, separate)]


def _unlisted_separate_networks(job: Job, checked: Checked, tuned: Tuned) -> list[Run]:
    """The runs of ONE that FWT needs, and that are none of the job's rows."""
    runs = plan_runs(job, tuned)
    rows = [run for run in runs if run.label in checked.need_separate_networks and run.evaluate == "all"]
    listed = {_pairing(run) for run in runs if results.is_plain_one(run.label, run.strategy)}
    return [run for run in plan_separate_networks(job, rows, tuned) if _pairing(run) not in listed]


def _pairing(run: Run) -> str:
    return results.pairing(run.settings() | {"data_checksum": None})  # All of a job's runs have the same.


def _runs_to_check(job: Job) -> list[Run]:
    """One run of each row or, under tuning, enough to show that its ranges hold no invalid value."""
    one_seed = job.model_copy(update={"seeds": job.seeds[:1]})
    rows = plan_runs(one_seed)
    if not job.tune:
        return rows
    samples = {run.label: space_of(job, run).samples(run.optimizer) for run in rows}
    rounds = (
        {label: own[at] for label, own in samples.items() if own[at:]} for at in range(max(map(len, samples.values())))
    )
    return [run for tuned in rounds for run in plan_runs(one_seed, tuned) if run.label in tuned]


def _with_device(job: Job) -> Job:
    """A login node says nothing about the cluster, so under Slurm `auto` follows what the job asks for."""
    if job.slurm is not None:
        best = "cuda" if asks_for_gpus(job) else "cpu"
    else:
        best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if job.device == "cpu" and best != "cpu":
        _say(f"There is a GPU, but this job runs on the CPU. To use the GPU, add --device {best} or --device auto.")
    return job.model_copy(update={"device": best}) if job.device == "auto" else job


def _claim(folder: Path, again: bool) -> None:
    """Refuses a folder whose result files are somebody else's. With `again`, it moves ours out of the way."""
    paths = [path for name in RESULT_FILES if (path := folder / name).exists()]
    for path in paths:
        if not results.is_ours(path):
            raise InputError(f"{path} was not written by this command. Move it, or choose another --out.")
    if again and (earlier := paths + list(folder.glob("runs"))):
        kept = ", ".join(results.set_aside(path).name for path in earlier)
        _say(f"The earlier runs are kept as {kept}. If this job is stopped, resume it without --again.")


def _check(runs: list[Run], on_slurm: bool) -> Checked:
    """Reads the data and builds every strategy once, so that bad input stops the job before any training."""
    data: dict[tuple[str, int], str] = {}

    def data_of(run: Run, seed: int) -> str:
        if (key := (run_data.benchmark_arguments(run), seed)) not in data:
            data[key] = run_data.data_checksum(run, seed)
        return data[key]

    at_seed_0, streams, weights, by_model, need_separate = data_of(runs[0], 0), {}, {}, {}, set()
    here = {"seed": 0, "device": "cpu"} if on_slurm else {"seed": 0}  # A login node has no GPU.
    for run in (run.model_copy(update=here) for run in runs):
        if (kind := (run.heads, run_data.benchmark_arguments(run))) not in streams:
            streams[kind] = run_data.build_stream(run)
        stream = streams[kind]
        strategy = building.build_strategy(building.with_automatic_choices(run, stream), stream, ContinualMetrics())
        is_ours = run.model is None or run.model in catalog.MODELS
        weights[run.label] = by_model[run.model] = "" if is_ours else checksum(tensors_in(strategy.model.state_dict()))
        can_transfer = run.method.family != "joint" and not trains_separate_networks(strategy)
        if can_transfer and transfer_of(strategy, stream.task_labels) == Transfer.VS_ONE:
            need_separate.add(run.label)

    code_of = cache(code_checksum)

    def identify(run: Run) -> dict[str, str]:
        own = weights.get(run.label, by_model.get(run.model, ""))
        # A benchmark's code counts too, since the data's checksum misses what only training does to a sample.
        own += "".join(map(code_of, (run.strategy, run.model, run.benchmark)))
        return {"data_checksum": at_seed_0, "contents": data_of(run, run.seed) + own}

    return Checked(identify, need_separate)


def _tune(job: Job, checked: Checked, command: str) -> tuple[Tuned, Tuned]:
    """By label, the settings that won on validation data, and what the row's records say of its search."""
    from avalanche_ext.experiments.tuning import searched  # Only this needs Optuna.

    earlier, records = _earlier(job.folder / TUNING), []

    def run_all(runs: list[Run]) -> list[Record]:
        records.extend(found := _run_all(job, runs, checked, None, earlier))
        return found

    searches = searched(job, lambda t: [*plan_runs(job, t), *_unlisted_separate_networks(job, checked, t)], run_all)
    best = {label: settings for label, search in searches.items() if (settings := search.winner()) is not None}
    if untuned := sorted({run.label for run in plan_runs(job)} - best.keys()):
        _say(f"Not tuned, because no setting is left to vary, or every trial failed: {', '.join(untuned)}.")
    for label, settings in best.items():
        _say(f"{label} won with {searches[label].described(settings)}.")
    results.write_results(job.folder / TUNING, records, command, best=best)
    return best, {
        label: {"tuned": True, "trials": len(searches[label].trials), "at_edge": searches[label].at_edge(settings)}
        for label, settings in best.items()
    }


def _earlier(path: Path) -> list[Record]:
    """Result files are what gets committed and copied, so their runs count as finished even without `runs/`."""
    try:
        runs = results.read_results(path)
    except InputError:  # There is none, or it is damaged. `write_results` keeps a copy of a damaged one.
        return []
    return [{key: value for key, value in run.items() if key not in _ADDED_BY_THE_JOB} for run in runs]


def _run_all(
    job: Job,
    runs: list[Run],
    checked: Checked,
    project: str | None,
    earlier: Sequence[Record],
    separate: dict[str, Record] | None = None,
) -> list[Record]:
    """A run that is finished in the job's folder, or among the `earlier` records, is not repeated."""
    runs = [run.model_copy(update=checked.identify(run)) for run in runs]
    unique, folder = {run.key: run for run in runs}, job.folder.resolve()
    known = {record.get("key"): record for record in earlier if results.is_finished(record)}
    stored = {key: finished_record(run, folder) or known.get(key) for key, run in unique.items()}
    done = {k: r for k, r in stored.items() if r is not None and project in (None, r.get("wandb_project"))}
    if done:
        _say(f"{len(done)} of {len(unique)} runs are finished already.")
    pending = sorted((run for key, run in unique.items() if key not in done), key=lambda run: run.seed)
    # Logging FWT against ONE after each task needs ONE's result first.
    ones = [key for key, run in unique.items() if project and results.is_plain_one(run.label, run.strategy)]
    progress = workers(job, len(pending)) == 1 and job.slurm is None and sys.stderr.isatty()
    for phase in ([run for run in pending if run.key in ones], [run for run in pending if run.key not in ones]):
        found = (separate or {}) | {_pairing(unique[key]): done[key] for key in ones if key in done}
        diagonals = {at: scores.diagonal(one["accuracy_matrix"] or []) for at, one in found.items()}
        calls = [(run, folder, diagonals.get(_pairing(run)), project, progress) for run in phase]
        for run, record in execute_all(calls, job):
            done[run.key] = record
            outcome = f"failed: {record['error']}" if "error" in record else f"{run.split} ACC {record['acc']:.2%}"
            _say(f"[{len(done)}/{len(unique)}] {run.label}, seed {run.seed}: {outcome}")
    return [done[run.key] for run in runs]


def _say(message: str) -> None:
    print(tables.printable(message), file=sys.stderr, flush=True)
