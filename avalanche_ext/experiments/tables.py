"""Runs, averaged over seeds, as tables. Names come from users, so each format escapes them."""

import csv
import io
import itertools
import json
import math
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from avalanche_ext.errors import InputError
from avalanche_ext.experiments import catalog
from avalanche_ext.experiments.descriptions import describe
from avalanche_ext.experiments.planning import is_tuned, marks, row_name, variant_name
from avalanche_ext.experiments.results import FIGURES, SAME_DATA, Record, is_finished, is_separate
from avalanche_ext.text import aligned, printable

# Heading, the factor from the stored figure, and decimals.
COLUMNS = {
    "acc": ("ACC %", 100, 2),
    "bwt": ("BWT", 100, 2),
    "fwt": ("FWT", 100, 2),
    "fwt_vs_one": ("FWT vs ONE", 100, 2),
    "average_incremental_acc": ("AIA %", 100, 2),
    "forgetting": ("Forgetting", 100, 2),
    "train_seconds": ("Seconds", 1, 1),
    "inference_bytes": ("Inference kB", 1e-3, 0),
    "training_bytes": ("Training kB", 1e-3, 0),
    "cap": ("CAP %", 100, 1),
    "peak_memory": ("Peak MB", 1e-6, 0),
    "task_found": ("Task found %", 100, 2),
    "acc_with_labels": ("ACC % with labels", 100, 2),
    "router_acc": ("ACC % of router alone", 100, 2),
}
OTHER_COLUMNS = ("seeds", "optimizer", "difference")
METRICS_NOTE = "The columns are defined in docs/reference.md, under Metrics."
ON_REQUEST = ("cap", "peak_memory")  # A terminal has no room for them.
UNDEFINED = "n/a"


@dataclass
class Group:
    """One strategy's runs on one benchmark and protocol, which differ only in their seeds."""

    benchmark: str
    protocol: str
    strategy: str
    own_name: str | None = None  # what the user wants the row to be called
    runs: dict[int, Record] = field(default_factory=dict)
    finished: dict[int, Record] = field(default_factory=dict)

    def values(self, key: str) -> list[float]:
        return [run[key] for run in self.finished.values() if run.get(key) is not None]


def stream_name(record: Record) -> str:
    scenario = record["settings"].get("scenario")
    return f"{record['benchmark']} ({scenario})" if scenario else record["benchmark"]


def with_row_names(records: Sequence[Record]) -> list[Record]:
    """Files from before version 0.4 may call a run `osn` that left out Eq. 8 and 9."""

    def name(run: Record) -> str:
        ours = run["strategy"].partition("@")[0]
        departures = describe(ours).departures if ours in catalog.STRATEGIES else {}
        return row_name(run["strategy"], run["settings"].get("options", {}), departures)

    return [run | {"strategy": name(run)} for run in records]


def group_runs(records: Sequence[Record], own_names: Mapping[str, str] | None = None) -> list[Group]:
    groups: dict[tuple[str, str, str], Group] = {}
    for record in records:
        key = (stream_name(record), str(record["settings"].get("protocol", "")), record["strategy"])
        group = groups.setdefault(key, Group(*key, (own_names or {}).get(record["strategy"])))
        if is_finished(record) and group.finished:
            _require_same_settings(group, record)
        earlier = group.finished.get(record["seed"])
        if earlier is None:
            group.runs[record["seed"]] = record
            group.finished |= {record["seed"]: record} if is_finished(record) else {}
        elif is_finished(record) and earlier["accuracy_matrix"] != record["accuracy_matrix"]:
            raise InputError(
                f"{key[2]} on {key[0]} has two different results for seed {record['seed']}. Leave one out."
            )
    return list(groups.values())


def _require_same_settings(group: Group, record: Record) -> None:
    ours, theirs = next(iter(group.finished.values()))["settings"], record["settings"]
    for key in sorted((ours.keys() | theirs.keys()) - {"seed", "threads", "device"}):
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"Cannot average {group.strategy} on {group.benchmark}: the runs' protocols differ in {key} "
                f"({json.dumps(ours.get(key))} and {json.dumps(theirs.get(key))}). Report them separately."
            )


def paired_difference(group: Group, reference: Group) -> tuple[float, float | None] | None:
    """The mean ACC difference over the seeds and data that both ran on, and half its 95% t interval."""
    from scipy.stats import t

    pairs = [(run, reference.finished[seed]) for seed, run in group.finished.items() if seed in reference.finished]
    same = [(a, b) for a, b in pairs if all(a["settings"].get(key) == b["settings"].get(key) for key in SAME_DATA)]
    differences = [a["acc"] - b["acc"] for a, b in same if None not in (a["acc"], b["acc"])]
    if not differences or group is reference:
        return None
    count = len(differences)
    return fmean(differences), t.ppf(0.975, count - 1) * stdev(differences) / math.sqrt(count) if count > 1 else None


def differences(groups: Sequence[Group], reference: str | None) -> list[tuple[float, float | None] | None]:
    by_protocol = {(g.benchmark, g.protocol): g for g in groups if g.strategy == reference}
    pairs = ((group, by_protocol.get((group.benchmark, group.protocol))) for group in groups)
    return [None if other is None else paired_difference(group, other) for group, other in pairs]


def mean_and_deviation(values: Sequence[float], scale: float, decimals: int) -> str:
    if not values:
        return UNDEFINED
    spread = stdev(values) * scale if len(values) > 1 else None
    shown = f"{fmean(values) * scale:z.{decimals}f}"
    return shown if spread is None or (decimals == 0 and spread < 0.5) else f"{shown} ± {spread:.{decimals}f}"


def rows(
    groups: Sequence[Group], reference: str | None = None, keys: Sequence[str] | None = None, for_paper: bool = False
) -> list[list[str]]:
    """The heading and one row per group. Benchmark and protocol get a column where they differ."""
    keys = ["seeds", *_usual_figures(groups), "optimizer", "difference"] if keys is None else keys
    keys = [key for key in keys if key != "difference" or reference is not None]
    varying = [name for name in ("benchmark", "protocol") if len({getattr(group, name) for group in groups}) > 1]
    headings = {key: heading for key, (heading, *_) in COLUMNS.items()}
    definitions = fwt_definitions(groups)
    headings["fwt"] += f" ({definitions[0]})" if len(definitions) == 1 else ""
    names = [title(group, groups) if for_paper else group.own_name or group.strategy for group in groups]
    references = (name for name, group in zip(names, groups, strict=True) if group.strategy == reference)
    gain = f"Gain over {next(references, reference)}"
    gain += " (95% interval)" * any(len(group.finished) > 1 for group in groups)
    headings |= {"seeds": "Seeds", "optimizer": "Optimizer", "difference": gain}
    table = [["Strategy", *map(str.capitalize, varying), *(headings[key] for key in keys)]]
    for name, group, difference in zip(names, groups, differences(groups, reference), strict=True):
        failed = len(group.runs) - len(group.finished)
        cells = {key: mean_and_deviation(group.values(key), *COLUMNS[key][1:]) for key in keys if key in COLUMNS}
        if "fwt" in cells and len(definitions) > 1:
            cells["fwt"] += "".join(f" ({each})" for each in fwt_definitions([group]))
        cells["seeds"] = f"{len(group.finished)}" + (f" ({failed} failed)" if failed else "")
        cells |= {"optimizer": _setup(group), "difference": _with_interval(*difference) if difference else UNDEFINED}
        table.append([name, *(getattr(group, part) for part in varying), *(cells[key] for key in keys)])
    return table


def fwt_definitions(groups: Sequence[Group]) -> list[str]:
    runs = (run for group in groups for run in group.finished.values() if run.get("fwt") is not None)
    return sorted({run["fwt_definition"] for run in runs})


def _with_interval(mean: float, half: float | None) -> str:
    interval = "" if half is None else f" ({100 * (mean - half):+.2f} to {100 * (mean + half):+.2f})"
    return f"{100 * mean:+z.2f}{interval}"


def title(group: Group, groups: Sequence[Group], with_protocol: bool = False) -> str:
    """A group's name in a paper's table or figure, such as "OSN (rho=0)".

    A borrowed router is mentioned even after a name that the user chose.
    """
    strategy, _, variant = group.strategy.partition("@")
    namesakes = {other.strategy.partition("@")[0] for other in groups if _title(other) == _title(group)}
    name = group.own_name or (_title(group) if len(namesakes) == 1 or strategy in catalog.STRATEGIES else strategy)
    notes = variant.split(",") if variant and not group.own_name else []
    notes += [f"with {' and '.join(added)}"] if not group.own_name and (added := additions(group)) else []
    if with_protocol and len({other.protocol for other in groups}) > 1 and group.protocol:
        notes.append(group.protocol)
    if _borrows_router(next(iter(group.runs.values()))) and "router" not in name.lower():
        notes.append("with STILPlus's router")
    return f"{name} ({', '.join(notes)})" if notes else name


def additions(group: Group) -> dict[str, dict[str, Any]]:
    """What a row's method has beyond its paper, and the arguments that would take each out."""
    run = next(iter(group.runs.values()))
    family = run.get("family") or run["settings"].get("strategy", group.strategy.partition("@")[0])
    # Older files list neither these nor the default arguments, and may come from before centred energy.
    declared, defaults = (
        (describe(family).additions, describe(family).defaults) if family in catalog.STRATEGIES else ({}, {})
    )
    used = defaults | {"centred": False} | run["settings"].get("options", {}) | run.get("arguments", {})
    named = marks(group.strategy)
    return {
        name: without
        for name, without in run.get("additions", declared).items()
        if any(used.get(key) != value and key not in named for key, value in without.items())
    }


def _title(group: Group) -> str:
    """As the papers spell it. Files before version 0.4 hold none, and a report imports no code of the user's."""
    name = group.strategy.partition("@")[0]
    if name in catalog.STRATEGIES:
        return describe(name).title
    last_part = re.split("[.:]", name)[-1] if catalog.is_import_path(name) else name
    return str(next(iter(group.runs.values())).get("title") or last_part)


def unequal_conditions(groups: Sequence[Group]) -> list[str]:
    """The settings of the data and the backbone in which rows of one stream differ, without their names saying so."""
    values: dict[tuple[str, str, str], set[str]] = {}
    for group in groups:
        named = set(marks(group.strategy))
        for run, key in itertools.product(group.finished.values(), {*SAME_DATA, "model", "image_size"} - named):
            value = json.dumps(run["settings"].get(key), sort_keys=True)
            values.setdefault((group.benchmark, group.protocol, key), set()).add(value)
    return sorted({key for (_, _, key), found in values.items() if len(found) > 1})


def _borrows_router(run: Record) -> bool:
    """A published method has no way to find a task, so its figure without labels is partly ours."""
    settings = run["settings"]
    is_ours = (run.get("family") or settings.get("strategy")) in ("stil+", "osn+", "router")
    return ("task_found" in run or bool(settings.get("options", {}).get("infer_task"))) and not is_ours


def _figures(groups: Sequence[Group]) -> list[str]:
    return [key for key in COLUMNS if key in FIGURES or any(group.values(key) for group in groups)]


def _usual_figures(groups: Sequence[Group]) -> list[str]:
    repeats_fwt = all(group.values("fwt") == group.values("fwt_vs_one") for group in groups)
    return [key for key in _figures(groups) if key not in (*ON_REQUEST, *["fwt_vs_one"] * repeats_fwt)]


def _setup(group: Group) -> str:
    """What makes a comparison unequal, if anything does."""
    run = next(iter(group.runs.values()))
    settings = run["settings"]
    if "optimizer" not in settings or settings.get("strategy") == "prototypes":
        return UNDEFINED
    remarks = ["one head"] * (settings.get("heads") == "one") + ["our router"] * _borrows_router(run)
    remarks += ["untuned"] * (not is_tuned(run))
    return ", ".join([f"{settings['optimizer']} {settings.get('lr')}", *remarks])


def as_text(table: Sequence[Sequence[str]]) -> str:
    """Empty columns are left out. Those that do not fit the terminal go on below, beside the names again."""
    width = shutil.get_terminal_size((sys.maxsize, 1)).columns
    filled = [column for column in range(1, len(table[0])) if any(row[column] != UNDEFINED for row in table[1:])]

    def lines_of(columns: list[int]) -> list[str]:
        return aligned([[row[0], *(row[column] for column in columns)] for row in table], are_figures=True)

    blocks: list[list[int]] = [[]]
    for column in filled:
        if blocks[-1] and max(map(len, lines_of([*blocks[-1], column]))) > width:
            blocks.append([])
        blocks[-1].append(column)
    return "\n\n".join("\n".join(lines_of(block)) for block in blocks)


def for_terminal(records: Sequence[Record]) -> str:
    failures = [f"{r['strategy']}, seed {r['seed']} failed: {r['error']}" for r in records if not is_finished(r)]
    groups = group_runs(records)
    lines = [METRICS_NOTE, *notes(groups)]
    full = dict.fromkeys(
        r["strategy"]
        for r in records
        if any(share > 0.999 for share in r.get("fullness", {}).values())
        and not r.get("arguments", {}).get("top_k")  # STIL's tasks still learn in the open directions.
    )
    lines += [f"A layer has no room left under {', '.join(full)}: see layer_room.png."] if full else []
    return "\n".join([as_text(rows(groups)), "", *map(printable, [*lines, *failures])])


def notes(groups: Sequence[Group]) -> list[str]:
    """What a reader must know to trust the table."""
    firsts = [(group, next(iter(group.finished.values()))) for group in groups if group.finished]
    lines = []
    for group, _ in firsts:
        if added := additions(group):
            name = group.strategy.partition("@")[0]
            published = variant_name(name, {key: value for each in added.values() for key, value in each.items()})
            lines.append(f"{name} adds {' and '.join(added)} to its paper. Without, it is {published}.")
    for group, run in firsts:
        used = run["settings"] | run.get("arguments", {})
        if edges := ", ".join(f"{key}={used.get(key)}" for key in run.get("at_edge", ())):
            lines.append(f"{group.strategy} on {group.benchmark} won at the edge of a range: {edges}. See --search.")
    if len(counts := {run["trials"] for _, run in firsts if "trials" in run}) > 1:
        fewer = [f"{g.strategy} ({run['trials']})" for g, run in firsts if run.get("trials", max(counts)) < max(counts)]
        lines.append(f"These rows had fewer than {max(counts)} trials: {', '.join(fewer)}.")
    if lacking := [group.strategy for group, run in firsts if run.get("fwt") is None and _could_have_fwt(run)]:
        fix = "run compare without --evaluate learnt, which also trains the separate networks that FWT may need"
        lines.append(f"FWT is missing for {', '.join(dict.fromkeys(lacking))}. For it, {fix}.")
    return list(dict.fromkeys(lines))


def _could_have_fwt(run: Record) -> bool:
    matrix = run["accuracy_matrix"]
    return len(matrix) > 1 and matrix[0][0] is not None and not is_separate(run)


def as_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", printable(text))


def markdown(table: Sequence[Sequence[str]]) -> str:
    head, *body = (list(map(as_markdown, row)) for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body])


def as_csv(groups: Sequence[Group], reference: str) -> str:
    """Unrounded figures in the result file's units. A name that a spreadsheet would run gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    keys = _figures(groups)
    figures = [f"{key}_{part}" for key in keys for part in ("mean", "std")]
    last = ["acc_difference", "half_interval", "optimizer", "fwt_definition"]
    writer.writerow(["strategy", "benchmark", "protocol", "seeds", "failed", *figures, *last])
    for group, difference in zip(groups, differences(groups, reference), strict=True):
        texts = (group.strategy, group.benchmark, group.protocol, _setup(group))
        *names, setup = (re.sub(r"^(?=\s*[=+\-@])", "'", printable(text)) for text in texts)
        row: list[object] = [*names, len(group.finished), len(group.runs) - len(group.finished)]
        for values in map(group.values, keys):
            row += [fmean(values) if values else None, stdev(values) if len(values) > 1 else None]
        writer.writerow([*row, *(difference or (None, None)), setup, *(fwt_definitions([group]) or [None])])
    return text.getvalue()
