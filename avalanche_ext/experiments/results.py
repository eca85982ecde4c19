"""The result file. docs/reference.md describes its format."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avalanche_ext.errors import InputError
from avalanche_ext.evaluation import scores
from avalanche_ext.evaluation.transfer import Transfer
from avalanche_ext.experiments.config_files import decode
from avalanche_ext.experiments.planning import SAME_NETWORK, marks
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
    named |= {"title": run.method.title, "family": run.method.family, "additions": run.method.additions}
    named |= {"data_name": Path(run.data).resolve().name} if run.data and run.benchmark in ("folder", "texts") else {}
    return {**named, "status": "finished", "accuracy_matrix": None, **dict.fromkeys(FIGURES)}


def failed_record(run: Run, error: str) -> Record:
    return {**_blank(run), "status": "failed", "error": error}


def unfinished_record(run: Run, initial: scores.Row, matrix: Sequence[scores.Row], measures: Record) -> Record:
    """The rows so far. It has no figures, since they would pass for those of the whole stream."""
    return {**_blank(run), "status": "unfinished", "accuracy_matrix": matrix, "initial_accuracy": initial, **measures}


def write_unfinished(path: Path, record: Record) -> None:
    write_text(path, json.dumps({"format": FORMAT, "runs": [record]}) + "\n")


def new_record(run: Run, initial: scores.Row, matrix: Sequence[scores.Row], seconds: float, measures: Record) -> Record:
    figures = {"acc": scores.acc(matrix), "bwt": scores.bwt(matrix)}
    measured = {"accuracy_matrix": matrix, "initial_accuracy": initial, "train_seconds": round(seconds, 3)}
    return _with_matrix_figures({**_blank(run), **figures, **measured, **measures})


def _with_matrix_figures(record: Record) -> Record:
    """Older files lack these, or have the zero-shot FWT under any heads. They follow from the accuracies."""
    if not is_finished(record):
        return record | {"average_incremental_acc": None, "forgetting": None}
    matrix, settings = record["accuracy_matrix"], record["settings"]
    had_own_heads = settings.get("heads") == "per-task" and "scenario" not in settings
    transfer = record.get("fwt_definition") or (Transfer.VS_ONE if had_own_heads else Transfer.ZERO_SHOT).value
    initial, separate = record.get("initial_accuracy"), record.get("separate_accuracies")
    fwt = scores.forward_transfer(matrix, initial, separate, transfer == Transfer.VS_ONE, is_separate(record))
    stored = record["fwt_vs_one" if transfer == Transfer.VS_ONE else "fwt"]
    return record | {
        "fwt": stored if fwt is None and not is_separate(record) else fwt,
        "fwt_definition": transfer,
        "average_incremental_acc": scores.average_incremental_acc(matrix),
        "forgetting": scores.forgetting(matrix),
    }


def is_finished(record: Record) -> bool:
    return record.get("status", "finished") == "finished"


def is_separate(record: Record) -> bool:
    """Whether the run trained each task from the start, in a network of its own."""
    settings = record["settings"]
    arguments = record.get("arguments", settings.get("options", {}))
    return (record.get("family") or settings.get("strategy")) == "one" and not arguments.get("warm_start")


def is_plain_one(label: str, strategy: str | None) -> bool:
    """Whether a row is ONE, under any of its names, and no variant of it but for its network."""
    return (strategy or label) == "one" and marks(label).keys() <= set(SAME_NETWORK)


def pairing(settings: dict[str, Any]) -> str:
    """A run is measured against the separate networks with the same data, backbone, seed and protocol."""
    protocol = str(settings.get("protocol")).removesuffix("-modified")
    return json.dumps([protocol, *map(settings.get, (*SAME_DATA, *SAME_NETWORK, "seed"))], sort_keys=True)


def with_fwt_vs_one(records: Sequence[Record], others: Sequence[Record] = ()) -> list[Record]:
    """Gives each run that lacks them the accuracies of separate networks, from among `records` and `others`."""
    diagonals = {
        pairing(record["settings"]): scores.diagonal(record["accuracy_matrix"])
        for record in reversed([*records, *others])
        if is_plain_one(record["strategy"], record["settings"].get("strategy")) and is_finished(record)
    }

    def completed(record: Record) -> Record:
        separate = record.get("separate_accuracies") or diagonals.get(pairing(record["settings"]))
        if not separate or not is_finished(record):
            return record
        gain = scores.fwt_vs_one(record["accuracy_matrix"], separate)
        return _with_matrix_figures(record | {"separate_accuracies": separate, "fwt_vs_one": gain})

    return list(map(completed, records))


def set_aside(path: Path) -> Path:
    """Moves a file or folder to the first free name such as `results.1.json`."""
    return path.rename(_free_name(path))


def _free_name(path: Path) -> Path:
    return next(p for n in itertools.count(1) if not (p := path.with_suffix(f".{n}{path.suffix}")).exists())


def write_results(path: Path, records: Sequence[Record], command: str, **more: Any) -> Path | None:
    """Returns where the old file went, if it held finished runs that the new one lacks."""
    kept = None
    if path.exists() and not _is_covered(path, records):
        kept = _free_name(path)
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
    rows = [row for key in ("initial_accuracy", "separate_accuracies") if matrix and (row := record.get(key))]
    if any(len(row) != len(matrix) for row in rows):
        raise ValueError("a row of accuracies does not fit the matrix")
    figures = [*(record[key] for key in FIGURES), *map(record.get, ("cap", "peak_memory"))]
    for value in itertools.chain(figures, *matrix, *rows):
        if value is not None and (type(value) not in (int, float) or not math.isfinite(value)):
            raise TypeError(f"{value!r} is not a number")
