"""The main job: check, tune, run, and write the results."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from avalanche_ext.errors import InputError
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.experiments import building, catalog, figures, outputs, results, run_data, tables, tracking, tuning
from avalanche_ext.experiments.executors import execute_all, workers
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.results import Record
from avalanche_ext.experiments.runner import finished_record
from avalanche_ext.experiments.settings import Job, Run
from avalanche_ext.experiments.slurm import asks_for_gpus
from avalanche_ext.inspection.nests import checksum, tensors_in

Identify = Callable[[Run], dict[str, str]]  # gives the checksums under which a run is stored and reused


def compare(job: Job, command: str) -> bool:
    """Returns whether every run finished."""
    job = _with_device(job)
    planned = plan_runs(job)
    if job.wandb is not None:
        tracking.require_login(job.wandb, job.folder)
    identify = _check(planned, on_slurm=job.slurm is not None)
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(job.folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another sweep is writing to {job.folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {job.folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        _claim(job.folder)
        best = _tune(job, identify, command) if job.tune else {}
        earlier = _earlier(job.folder / "results.json")
        records = results.with_fwt_vs_one(_run_all(job, plan_runs(job, best), identify, job.wandb, earlier))
        records = [record | {"tuned": True} if record["strategy"] in best else record for record in records]
        config = job.model_dump()
        if kept := results.write_results(job.folder / "results.json", records, command, config=config):
            _say(f"The earlier results had other settings, and are kept as {kept}.")
        outputs.write_own_text(job.folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        print(tables.for_terminal(records))
        figures.draw_all(tables.group_runs(records), job.folder, ["png"])
    _say(f"Results, figures and config.yaml are in {job.folder}.")
    return all(map(results.is_finished, records))


def _with_device(job: Job) -> Job:
    """A login node says nothing about the cluster, so under Slurm `auto` follows what the job asks for."""
    if job.slurm is not None:
        best = "cuda" if asks_for_gpus(job) else "cpu"
    else:
        best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if job.device == "cpu" and best != "cpu":
        _say(f"There is a GPU, but this job runs on the CPU. To use the GPU, add --device {best} or --device auto.")
    return job.model_copy(update={"device": best}) if job.device == "auto" else job


def _claim(folder: Path) -> None:
    """Refuses a folder whose result files are somebody else's."""
    for path in (folder / "results.json", folder / "tuning.json"):
        if path.exists() and not results.is_ours(path):
            raise InputError(f"{path} was not written by this command. Move it, or choose another --out.")


def _check(runs: list[Run], on_slurm: bool) -> Identify:
    """Reads the data and builds every strategy once, so that bad input stops the job before any training."""
    data: dict[tuple[str, int], str] = {}

    def data_of(run: Run, seed: int) -> str:
        if (key := (run_data.benchmark_arguments(run), seed)) not in data:
            data[key] = run_data.data_checksum(run, seed)
        return data[key]

    at_seed_0, streams, weights = data_of(runs[0], 0), {}, {}
    here = {"seed": 0, "device": "cpu"} if on_slurm else {"seed": 0}  # A login node has no GPU.
    for run in {run.label: run.model_copy(update=here) for run in runs}.values():
        if (kind := (run.heads, run_data.benchmark_arguments(run))) not in streams:
            streams[kind] = run_data.build_stream(run)
        stream = streams[kind]
        model = building.build_strategy(building.with_automatic_choices(run, stream), stream, ContinualMetrics()).model
        is_ours = run.model is None or run.model in catalog.MODELS
        weights[run.label] = "" if is_ours else checksum(tensors_in(model.state_dict()))
    return lambda run: {"data_checksum": at_seed_0, "contents": data_of(run, run.seed) + weights[run.label]}


def _tune(job: Job, identify: Identify, command: str) -> dict[str, dict[str, Any]]:
    """By label, the settings that won on validation data."""
    trials, path = tuning.plan_trials(job), job.folder / "tuning.json"
    if untried := sorted({run.label for run in plan_runs(job)} - {trial.label for trial in trials}):
        _say(f"Not tuned, because no setting is left that the trials would vary: {', '.join(untried)}.")
    records = _run_all(job, [run for trial in trials for run in trial.runs], identify, None, _earlier(path))
    best = tuning.winners(trials, records)
    results.write_results(path, records, command, best=best)
    return best


def _earlier(path: Path) -> list[Record]:
    """Result files are what gets committed and copied, so their runs count as finished even without `runs/`."""
    try:
        return [{key: value for key, value in run.items() if key != "tuned"} for run in results.read_results(path)]
    except InputError:  # There is none, or it is damaged. `write_results` keeps a copy of a damaged one.
        return []


def _run_all(
    job: Job, runs: list[Run], identify: Identify, project: str | None, earlier: Sequence[Record]
) -> list[Record]:
    """A run that is finished in the job's folder, or among the `earlier` records, is not repeated."""
    runs = [run.model_copy(update=identify(run)) for run in runs]
    unique, folder = {run.key: run for run in runs}, job.folder.resolve()
    known = {record.get("key"): record for record in earlier if results.is_finished(record)}
    stored = {key: finished_record(run, folder) or known.get(key) for key, run in unique.items()}
    done = {k: r for k, r in stored.items() if r is not None and project in (None, r.get("wandb_project"))}
    if done:
        _say(f"{len(done)} of {len(unique)} runs are finished already.")
    pending = sorted((run for key, run in unique.items() if key not in done), key=lambda run: run.seed)
    # Logging FWT against ONE after each task needs ONE's result first.
    ones = [run for run in pending if project and results.is_plain_one(run.label, run.strategy)]
    phases = [ones, [run for run in pending if run not in ones]]
    progress = workers(job, len(pending)) == 1 and job.slurm is None and sys.stderr.isatty()
    for phase in phases:
        separate_of = results.separate_accuracies(list(done.values()))
        calls = [(r, folder, separate_of(r.settings()), project, progress) for r in phase]
        for run, record in execute_all(calls, job):
            done[run.key] = record
            outcome = f"failed: {record['error']}" if "error" in record else f"{run.split} ACC {record['acc']:.2%}"
            _say(f"[{len(done)}/{len(unique)}] {run.label}, seed {run.seed}: {outcome}")
    return [done[run.key] for run in runs]


def _say(message: str) -> None:
    print(tables.printable(message), file=sys.stderr, flush=True)
