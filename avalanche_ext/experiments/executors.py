"""Run many runs: one after another, on local cores, or on Slurm."""

from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import psutil
from joblib import Parallel, cpu_count, delayed

from avalanche_ext.experiments.results import Record, failed_record
from avalanche_ext.experiments.runner import execute
from avalanche_ext.experiments.settings import Job, Run
from avalanche_ext.experiments.slurm import on_slurm

MEMORY_MARGIN = 3

Call = tuple[Any, ...]  # the arguments of `execute`


def execute_all(calls: Sequence[Call], job: Job) -> Iterator[tuple[Run, Record]]:
    """Yields each run as it ends."""
    if not calls:
        return iter(())
    if job.slurm is not None:
        return on_slurm(_execute, calls, job)
    count = workers(job, len(calls))
    return _on_cores(calls, count) if count > 1 else map(_execute, calls)


def workers(job: Job, runs: int) -> int:
    """This process has read the data and built the models, so it shows roughly what a worker needs."""
    if job.jobs is not None or job.device != "cpu":
        return job.jobs or 1
    fitting = psutil.virtual_memory().available // (MEMORY_MARGIN * psutil.Process().memory_info().rss)
    return max(1, min(runs, cpu_count() // job.threads, fitting))


def _execute(call: Call) -> tuple[Run, Record]:
    return call[0], execute(*call)


def _on_cores(calls: Sequence[Call], jobs: int) -> Iterator[tuple[Run, Record]]:
    pending = {call[0].key: call for call in calls}
    try:
        for run, record in Parallel(jobs, batch_size=1, return_as="generator_unordered")(map(delayed(_execute), calls)):
            del pending[run.key]
            yield run, record
    except BrokenProcessPool:
        # A worker's death takes the whole pool down, so only running each alone shows which one died.
        if len(calls) == 1:
            yield calls[0][0], failed_record(calls[0][0], "Its process died, perhaps out of memory. Lower --jobs.")
        else:
            for call in pending.values():
                yield from _on_cores([call], jobs)
