"""Submit runs as a Slurm job array, and wait for them."""

import getpass
import json
import math
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from avalanche_ext.errors import InputError
from avalanche_ext.experiments.results import Record, failed_record
from avalanche_ext.experiments.settings import Job, Run
from avalanche_ext.files import write_text

LETTERS = {"A": "account", "C": "constraint", "G": "gpus", "J": "job_name", "c": "cpus_per_task", "p": "partition"}
LETTERS |= {"q": "qos", "t": "time", "w": "nodelist", "x": "exclude"}


def on_slurm(execute: Callable[[Any], Any], calls: Sequence[Any], job: Job) -> Iterator[tuple[Run, Record]]:
    """A run that an earlier command left in the queue is waited for, and not submitted again."""
    try:
        import submitit
    except ImportError:
        raise InputError('--slurm needs submitit. In a clone, run: pip install -e ".[slurm]"') from None
    folder = job.folder / "slurm"
    try:
        # submitit reads % in its folder as a placeholder, and Slurm does too.
        if "%" in str(job.folder.resolve()):
            raise ValueError("the result folder's path holds a %")
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(**_parameters(job, executor._valid_parameters()))
        ids = _still_queued(folder / "submitted.json")
        if new := [call for call in calls if call[0].key not in ids]:
            ids |= {call[0].key: one.job_id for call, one in zip(new, executor.map_array(execute, new), strict=True)}
            write_text(folder / "submitted.json", json.dumps(ids))
    except (RuntimeError, ValueError, TypeError, subprocess.CalledProcessError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Slurm took no job ({cause}). Check the --slurm settings, or use --jobs.") from None
    for run, *_ in calls:
        one: Any = submitit.SlurmJob(folder, ids[run.key])
        try:
            yield one.result()
        except RuntimeError:
            yield run, failed_record(run, f"Slurm job {one.job_id} ended early. See {one.paths.stderr}.")


def _still_queued(path: Path) -> dict[str, str]:
    """By run, the id of its job."""
    if not path.exists():
        return {}
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    queued = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    return {key: id for key, id in json.loads(path.read_text(encoding="utf-8")).items() if id in queued}


def _given(job: Job) -> dict[str, Any]:
    given = {name.lstrip("-").replace("-", "_"): value for name, value in (job.slurm or {}).items()}
    return {LETTERS.get(name, name): value for name, value in given.items()}


def asks_for_gpus(job: Job) -> bool:
    given = _given(job) | _given(job).get("additional_parameters", {})
    return any(name.startswith("gpus") or (name == "gres" and "gpu" in str(value)) for name, value in given.items())


def _parameters(job: Job, known: set[str]) -> dict[str, Any]:
    """sbatch's names, with or without dashes. Those that submitit lacks go to sbatch as they are."""
    given = {"job_name": "avalanche-ext", "time": 24 * 60, "cpus_per_task": job.threads, **_given(job)}
    if job.device.startswith("cuda") and not asks_for_gpus(job):
        given["gres"] = f"{given['gres']},gpu:1" if "gres" in given else "gpu:1"
    others = given.get("additional_parameters", {}) | {name: given[name] for name in given.keys() - known}
    own = {name: value for name, value in given.items() if name in known}
    return own | {"time": _minutes(str(given["time"])), "additional_parameters": others}


def _minutes(time: str) -> int:
    """submitit computes with the limit, so it needs a number."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        raise ValueError(f"time={time} is none of minutes, hours:minutes:seconds and days-hours")
    days, fields = parts[1], list(map(int, parts[2].split(":")))
    hours, minutes, seconds = [*([] if days or len(fields) == 3 else [0]), *fields, 0, 0][:3]
    return (24 * int(days or 0) + hours) * 60 + minutes + math.ceil(seconds / 60)
