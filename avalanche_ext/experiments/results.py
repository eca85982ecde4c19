"""The result file. docs/reference.md describes its format."""

import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from avalanche_ext.errors import InputError
from avalanche_ext.evaluation import scores
from avalanche_ext.experiments.config_files import decode
from avalanche_ext.experiments.settings import VERSION, Run
from avalanche_ext.files import write_text

FORMAT = 1
MAX_BYTES = 2**30
FIGURES = ("acc", "bwt", "fwt", "fwt_vs_one", "train_seconds", "inference_bytes", "training_bytes")
_SHOTS = ("shots", "test_shots")
# Runs that agree on these saw the same samples, so their accuracies can be subtracted.
SAME_DATA = ("benchmark", "benchmark_args", "data_checksum", "tasks", "first_tasks", "split", "scenario", *_SHOTS)

Record = dict[str, Any]


def _blank(run: Run) -> Record:
    named = {"strategy": run.label, "benchmark": run.benchmark, "seed": run.seed, "settings": run.settings()}
    named |= {"arguments": run.arguments, "version": VERSION, "key": run.key}
    named |= {"title": run.method.title, "family": run.method.family}
    return {**named, "status": "finished", "accuracy_matrix": None, **dict.fromkeys(FIGURES)}


def failed_record(run: Run, error: str) -> Record:
    return {**_blank(run), "status": "failed", "error": error}


def unfinished_record(run: Run, initial: scores.Row, matrix: Sequence[scores.Row], measures: Record) -> Record:
    """The rows so far. It has no figures, since they would pass for those of the whole stream."""
    return {**_blank(run), "status": "unfinished", "accuracy_matrix": matrix, "initial_accuracy": initial, **measures}


def write_unfinished(path: Path, record: Record) -> None:
    write_text(path, json.dumps({"format": FORMAT, "runs": [record]}) + "\n")


def new_record(run: Run, initial: scores.Row, matrix: Sequence[scores.Row], seconds: float, measures: Record) -> Record:
    figures = {"acc": scores.acc(matrix), "bwt": scores.bwt(matrix), "fwt": scores.fwt(matrix, initial)}
    measured = {"accuracy_matrix": matrix, "initial_accuracy": initial, "train_seconds": round(seconds, 3)}
    return _with_matrix_figures({**_blank(run), **figures, **measured, **measures})


def _with_matrix_figures(record: Record) -> Record:
    """Older files lack these two, which follow from the matrix alone."""
    matrix = record["accuracy_matrix"] if is_finished(record) else []
    return record | {
        "average_incremental_acc": scores.average_incremental_acc(matrix),
        "forgetting": scores.forgetting(matrix),
    }


def is_finished(record: Record) -> bool:
    return record.get("status", "finished") == "finished"


def is_plain_one(label: str, strategy: str | None) -> bool:
    """Whether a row is ONE, under any of its names, and no variant of it."""
    return (strategy or label) == "one" and "@" not in label


def separate_accuracies(records: Sequence[Record]) -> Callable[[dict[str, Any]], list[float] | None]:
    """From a run's settings to each task's accuracy under plain ONE, on the same data, seed and protocol."""

    def pairing(settings: dict[str, Any]) -> str:
        return json.dumps([settings.get(key) for key in (*SAME_DATA, "seed", "protocol")], sort_keys=True)

    diagonals = {
        pairing(record["settings"]): [row[task] for task, row in enumerate(record["accuracy_matrix"])]
        for record in reversed(records)
        if is_plain_one(record["strategy"], record["settings"].get("strategy")) and is_finished(record)
    }
    return lambda settings: diagonals.get(pairing(settings))


def with_fwt_vs_one(records: Sequence[Record]) -> list[Record]:
    separate_of = separate_accuracies(records)

    def completed(record: Record) -> Record:
        separate = separate_of(record["settings"]) if is_finished(record) else None
        return {**record, "fwt_vs_one": scores.fwt_vs_one(record["accuracy_matrix"], separate)} if separate else record

    return [completed(record) for record in records]


def write_results(path: Path, records: Sequence[Record], command: str, **more: Any) -> Path | None:
    """Returns where the old file went, if it held finished runs that the new one lacks."""
    kept = None
    if path.exists() and not _is_covered(path, records):
        kept = next(p for n in itertools.count(1) if not (p := path.with_suffix(f".{n}.json")).exists())
        kept.write_bytes(path.read_bytes())
    head = json.dumps({"format": FORMAT, "command": command, **more}).removesuffix("}")
    write_text(path, head + ', "runs": [\n' + ",\n".join(map(json.dumps, records)) + "\n]}\n")
    return kept


def is_ours(path: Path) -> bool:
    """Whether it begins as a result file does. It may be cut short or damaged further on."""
    with path.open("rb") as file:
        start = re.sub(rb"[^!-~]", b"", file.read(256))  # Spaces and an editor's encoding do not count.
    return b'{"format":'.startswith(start[:10])


def _is_covered(path: Path, records: Sequence[Record]) -> bool:
    try:
        old = read_results(path)
    except InputError:
        return False

    def outcomes(runs: Sequence[Record]) -> set[str]:
        return {json.dumps([r["settings"], r["accuracy_matrix"]], sort_keys=True) for r in runs if is_finished(r)}

    return outcomes(old) <= outcomes(records)


def read_results(path: Path) -> list[Record]:
    """The finished and the failed runs. One that is still going, or was stopped, is left out."""
    path = path / "results.json" if path.is_dir() else path
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB. Split the sweep into several folders.")
        content = json.loads(decode(path.read_bytes()))
        if content["format"] > FORMAT:
            raise InputError(f"{path} has the newer format {content['format']}. Upgrade avalanche-ext.")
        for record in content["runs"]:
            _check(record)
        return [_with_matrix_figures(record) for record in content["runs"] if record.get("status") != "unfinished"]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a folder that `compare` wrote.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is cut short or is not a result file ({error!r}). Run `compare` again.") from None


def _check(record: Record) -> None:
    for key, kind in (("strategy", str), ("benchmark", str), ("seed", int), ("settings", dict)):
        if not isinstance(record[key], kind):
            raise TypeError(f"{key} is {record[key]!r}")
    matrix = record["accuracy_matrix"] if is_finished(record) else []
    if any(len(row) != len(matrix) for row in matrix) or (is_finished(record) and not matrix):
        raise ValueError("an accuracy matrix is not square")
    for value in (*(record[key] for key in FIGURES), *itertools.chain(*matrix)):
        if value is not None and (type(value) not in (int, float) or not math.isfinite(value)):
            raise TypeError(f"{value!r} is not a number")
