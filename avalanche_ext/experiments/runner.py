"""One run: train task after task, and measure every task after each."""

import ctypes
import errno
import json
import platform
import shutil
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from tqdm import tqdm

from avalanche_ext.core.seeding import seed_globals
from avalanche_ext.errors import DivergedError, InputError, NoRoomWarning, is_machine_failure
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.evaluation.transfer import Transfer
from avalanche_ext.experiments import tracking
from avalanche_ext.experiments.building import build_strategy, with_automatic_choices
from avalanche_ext.experiments.epoch_checkpoints import EpochCheckpoints
from avalanche_ext.experiments.measures import measures
from avalanche_ext.experiments.peak_memory import PeakMemory
from avalanche_ext.experiments.pickles import load_pickle, save_pickle
from avalanche_ext.experiments.provenance import commit, hardware
from avalanche_ext.experiments.results import (
    Record,
    failed_record,
    is_separate,
    new_record,
    unfinished_record,
    write_unfinished,
)
from avalanche_ext.experiments.run_data import Stream, all_at_once, build_stream
from avalanche_ext.experiments.settings import Run
from avalanche_ext.files import write_text
from avalanche_ext.hosts.strategy import ContinualStrategy

# A run younger than this is quicker to repeat than to keep saving.
SAVE_AFTER_SECONDS = 5
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, KEPT_BYTES = -1, -3, 2**30  # The first two are from glibc's malloc.h.


def finished_record(run: Run, folder: Path) -> Record | None:
    try:
        return json.loads((folder / "runs" / f"{run.key}.json").read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return None


def _unfinished_path(run: Run, folder: Path) -> Path:
    return folder / f"unfinished-{run.key}.json"


def _prepare_process(run: Run) -> None:
    torch.set_num_threads(run.threads)
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into denormals, which are slow.
    libc = ctypes.CDLL(None) if run.device == "cpu" and platform.libc_ver()[0] == "glibc" else None
    # Otherwise glibc gives large tensors back to the system, and every step pays for fresh pages. Up to 2.34 it
    # refuses the first setting, and the second alone would slow a run.
    if libc is not None and libc.mallopt(M_MMAP_THRESHOLD, KEPT_BYTES):
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)


def execute(run: Run, folder: Path, separate: list[float] | None, project: str | None, progress: bool) -> Record:
    """The record of `run`: stored, resumed or new. A failure is a record too, and is tried again next time."""
    path = folder / "runs" / f"{run.key}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Workers can outlive a killed sweep, so its successor may find this run still going.
    with FileLock(path.with_name(f".{run.key}.lock")):
        record = finished_record(run, folder)
        if record is not None and (project is None or record.get("wandb_project") == project):
            return record
        try:
            _prepare_process(run)
            runner = _Runner(run, path.with_suffix(""), _unfinished_path(run, folder), separate, progress)
            record = runner.finish(record, project, folder) | {"key": run.key}  # as planned, before automatic choices
        except (DivergedError, InputError) as error:
            if run.split == "validation":  # A search is bound to have some of these.
                _unfinished_path(run, folder).unlink(missing_ok=True)
            return failed_record(run, str(error))
        except Exception as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:  # The other runs would train in vain.
                raise
            return failed_record(run, f"{type(error).__name__}: {error}")
        write_text(path, json.dumps(record))
        shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        _unfinished_path(run, folder).unlink(missing_ok=True)
        return record


class _Runner:
    def __init__(
        self, run: Run, checkpoints: Path, unfinished: Path, separate: list[float] | None, progress: bool
    ) -> None:
        self.stream: Stream = build_stream(run)
        self.unfinished = unfinished
        self.run, self.checkpoints, self.progress = with_automatic_choices(run, self.stream), checkpoints, progress
        self.metrics = ContinualMetrics(self.stream.scored_name, separate)
        self.metrics.explains_missing_fwt = False  # The job does, under its table.
        experiences = [*self.stream.train, *self.stream.scored]
        self.rebuilt = [self.metrics, *experiences, *(each.origin_stream for each in experiences)]  # in no pickle
        self.seconds, self.memory = 0.0, PeakMemory(run.device)
        self.machines, self.commits = [hardware(run.device)], [commit()]

    def finish(self, stored: Record | None, project: str | None, folder: Path) -> Record:
        name = f"{self.run.label} seed {self.run.seed}"
        self.logger, self.is_logged = None, False
        if project is not None:
            self.logger, self.is_logged = tracking.open_logger(self.run, project, folder, self.checkpoints)
        with self.logger or nullcontext(), warnings.catch_warnings():
            warnings.simplefilter("ignore", NoRoomWarning)  # The record's `fullness` says it.
            if stored is None:
                with self.memory:
                    stored = self._train(name)
            else:
                self.metrics.transfer = Transfer(stored["fwt_definition"])
                self.metrics.is_separate = is_separate(stored)
                self._recall([stored["initial_accuracy"], *stored["accuracy_matrix"]])
            if self.logger is not None:
                self.logger.summarise({key: stored[key] for key in tracking.SUMMARY if stored.get(key) is not None})
        return {**stored, "wandb_project": project} if project else stored

    def _train(self, name: str) -> Record:
        run, stream = self.run, self.stream
        strategy = build_strategy(run, stream, self.metrics)
        self.metrics.describe(strategy, stream.task_labels)
        try:
            strategy, done = self._resume(strategy)
        except Exception as error:
            if is_machine_failure(error):
                raise
            warnings.warn(f"{name} starts again, since its checkpoint is damaged: {error}", stacklevel=2)
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            self.metrics.reset()
            self.seconds, strategy, done = 0.0, build_strategy(run, stream, self.metrics), 0
        if not done and run.evaluate == "all":
            strategy.eval(stream.scored)
        experiences = [all_at_once(stream.train)] if run.method.family == "joint" else stream.train
        started, can_save = time.perf_counter(), True
        bar = tqdm(
            experiences[done:], name, len(experiences), False, initial=done, unit="task", disable=not self.progress
        )
        for experience in bar:
            strategy, epochs = self._resume_task(strategy, experience, name)
            classes = stream.classes if experience is experiences[-1] else None
            with tracking.watching(strategy, self.logger, classes) as logging_plugins:
                self._learn(strategy, experience, epochs, logging_plugins)
                is_partial = run.evaluate == "learnt" and run.method.family != "joint"
                strategy.eval(stream.scored[: len(self.metrics.trained)] if is_partial else stream.scored)
            if run.method.family == "joint":
                self._recall([self._row(0), *[[None] * len(stream.train)] * (len(stream.train) - 1), self._row(1)])
            else:
                self._log(len(self.metrics.trained))
                initial, *matrix = self._rows()
                write_unfinished(self.unfinished, unfinished_record(run, initial, matrix, self._provenance()))
                if can_save and (time.perf_counter() - started > SAVE_AFTER_SECONDS or done):
                    try:
                        self._save(strategy)
                    except Exception as error:
                        can_save = False
                        warnings.warn(f"{name} runs without checkpoints, since one failed: {error}", stacklevel=2)
            epochs.path.unlink(missing_ok=True)
        initial, *matrix = self._rows()
        found = {"peak_memory": self.memory.nbytes, "fwt_definition": self.metrics.transfer.value}
        found |= measures(strategy, stream.scored) | self._provenance()
        return new_record(run, initial, matrix, self.seconds, found)

    def _provenance(self) -> Record:
        return {"hardware": "; ".join(self.machines), "commit": "; ".join(filter(None, self.commits)) or None}

    def _add_provenance(self, earlier: dict[str, Any]) -> None:
        self.machines = list(dict.fromkeys([*earlier.get("machines", []), *self.machines]))
        self.commits = list(dict.fromkeys([*earlier.get("commits", []), *self.commits]))
        self.memory.include(earlier.get("peak_memory", 0))

    def _resume_task(self, strategy: Any, experience: Any, name: str) -> tuple[Any, EpochCheckpoints]:
        """The strategy as it was last saved within this task, if it was, and what saves it from here on."""
        rebuilt = [*self.rebuilt, experience, experience.origin_stream]  # That of `joint` is in no stream.
        path = self.checkpoints / f"{len(self.metrics.trained)}.epoch"
        epochs = EpochCheckpoints(path, rebuilt, {"machines": self.machines, "commits": self.commits})
        if path.exists():
            try:
                strategy = epochs.load()
            except Exception as error:
                if is_machine_failure(error):
                    raise
                warnings.warn(f"{name} starts its task again, since its checkpoint is damaged: {error}", stacklevel=2)
            self._add_provenance(epochs.notes)
            epochs.notes = {"machines": self.machines, "commits": self.commits}
        return strategy, epochs

    def _learn(self, strategy: Any, experience: Any, epochs: EpochCheckpoints, logging_plugins: list[Any]) -> None:
        device = torch.device(self.run.device)
        seed_globals(device, self.run.seed, "task", len(self.metrics.trained))  # for strategies that do not seed
        dtype = getattr(torch, self.run.precision)
        with torch.autocast(device.type, dtype, cache_enabled=False) if dtype != torch.float32 else nullcontext():
            epochs.train(strategy, experience, logging_plugins, reset_optimizer_state=True)
        if not all(bool(parameter.isfinite().all()) for parameter in strategy.model.parameters()):
            raise DivergedError("Training diverged: a weight is not finite. Lower the learning rate.")
        self.seconds += epochs.seconds

    def _rows(self) -> list[list[float | None]]:
        """The accuracies before any training, and then after each task."""
        return [self._row(index) for index in range(len(self.metrics.rows))]

    def _row(self, index: int) -> list[float | None]:
        return [self.metrics.rows[index].get(task) for task in range(len(self.stream.train))]

    def _recall(self, rows: list[Any], is_logged: bool = False) -> None:
        self.metrics.rows = [{task: value for task, value in enumerate(row) if value is not None} for row in rows]
        self.metrics.trained = list(range(len(rows) - 1))
        for tasks in () if is_logged else range(1, len(rows)):
            self._log(tasks)

    def _log(self, tasks: int) -> None:
        if self.logger is not None:
            self.logger.log_metrics(self.metrics.values(tasks))

    def _save(self, strategy: Any) -> None:
        """The progress file is written last and names its state, so a kill in between loses one task at most."""
        done = len(self.metrics.trained)
        state = self.checkpoints / f"{done}.state"
        if isinstance(strategy, ContinualStrategy):
            strategy.save(state)
        else:
            save_pickle(strategy, state, self.rebuilt)
        progress = {"rows": self._rows(), "seconds": self.seconds, "machines": self.machines, "commits": self.commits}
        write_text(self.checkpoints / "progress.json", json.dumps(progress | {"peak_memory": self.memory.nbytes}))
        for earlier in self.checkpoints.glob(f"{done - 1}.state*"):
            earlier.unlink()

    def _resume(self, strategy: Any) -> tuple[Any, int]:
        """The strategy as it was last saved between two tasks, and how many it has learnt."""
        if not (self.checkpoints / "progress.json").exists():
            return strategy, 0
        progress = json.loads((self.checkpoints / "progress.json").read_text(encoding="utf-8"))
        done = len(progress["rows"]) - 1
        if isinstance(strategy, ContinualStrategy):
            strategy.load(self.checkpoints / f"{done}.state")
        else:
            strategy = load_pickle(self.checkpoints / f"{done}.state", self.rebuilt)
        self._recall(progress["rows"], self.is_logged)
        self.seconds = progress["seconds"]
        self._add_provenance(progress)
        return strategy, done
