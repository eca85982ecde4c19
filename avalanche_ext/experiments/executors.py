"""Run many runs: one after another, on local cores, or on Slurm."""

from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from joblib import Parallel, delayed

from avalanche_ext.errors import InputError
from avalanche_ext.experiments.results import Record, failed_record
from avalanche_ext.experiments.runner import execute
from avalanche_ext.experiments.settings import Job, Run

Call = tuple[Any, ...]  # the arguments of `execute`


def execute_all(calls: Sequence[Call], job: Job) -> Iterator[tuple[Run, Record]]:
    """Yields each run as it ends."""
    if not calls:
        return iter(())
    if job.slurm is not None:
        return _on_slurm(calls, job)
    return _on_cores(calls, job.jobs) if job.jobs > 1 else map(_execute, calls)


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


def _on_slurm(calls: Sequence[Call], job: Job) -> Iterator[tuple[Run, Record]]:
    try:
        import submitit
    except ImportError:
        raise InputError('--slurm needs submitit. In a clone, run: pip install ".[slurm]"') from None
    parameters = {"job_name": "avalanche-ext", "time": 24 * 60, "cpus_per_task": job.threads, **(job.slurm or {})}
    try:
        # submitit reads % in its folder as a placeholder, and Slurm does too.
        if "%" in str(job.folder.resolve()):
            raise ValueError("the result folder's path holds a %")
        executor = submitit.SlurmExecutor(job.folder / "slurm")
        executor.update_parameters(**parameters)
        submitted = executor.map_array(_execute, calls)
    except (RuntimeError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Slurm took no job ({cause}). Check the --slurm settings, or use --jobs.") from None
    for call, one in zip(calls, submitted, strict=True):
        try:
            yield one.result()
        except RuntimeError:
            yield call[0], failed_record(call[0], f"Slurm job {one.job_id} ended early. See {one.paths.stderr}.")
