"""Runs, averaged over seeds, as tables. Names come from users, so each format escapes them."""

import csv
import io
import itertools
import json
import math
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from avalanche_ext.errors import InputError
from avalanche_ext.experiments import catalog
from avalanche_ext.experiments.descriptions import describe
from avalanche_ext.experiments.planning import is_tuned, row_name
from avalanche_ext.experiments.results import FIGURES, SAME_DATA, Record, is_finished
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
    "task_found": ("Task found %", 100, 2),
    "acc_with_labels": ("ACC % with labels", 100, 2),
    "router_acc": ("ACC % of router alone", 100, 2),
}
OTHER_COLUMNS = ("seeds", "optimizer", "difference")
METRICS_NOTE = "The columns are defined in docs/reference.md, under Metrics."
FWT_NOTE = "With a head per task, FWT is near 0 for every method: an unlearnt task's head is untrained."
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
        essential = describe(ours).essential if ours in catalog.STRATEGIES else ()
        return row_name(run["strategy"], run["settings"].get("options", {}), essential)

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
    keys = ["seeds", *_figures(groups), "optimizer", "difference"] if keys is None else keys
    keys = [key for key in keys if key != "difference" or reference is not None]
    varying = [name for name in ("benchmark", "protocol") if len({getattr(group, name) for group in groups}) > 1]
    headings = {key: heading for key, (heading, *_) in COLUMNS.items()}
    names = [title(group, groups) if for_paper else group.own_name or group.strategy for group in groups]
    references = (name for name, group in zip(names, groups, strict=True) if group.strategy == reference)
    gain = f"Gain over {next(references, reference)}"
    gain += " (95% interval)" * any(len(group.finished) > 1 for group in groups)
    headings |= {"seeds": "Seeds", "optimizer": "Optimizer", "difference": gain}
    table = [["Strategy", *map(str.capitalize, varying), *(headings[key] for key in keys)]]
    for name, group, difference in zip(names, groups, differences(groups, reference), strict=True):
        failed = len(group.runs) - len(group.finished)
        cells = {key: mean_and_deviation(group.values(key), *COLUMNS[key][1:]) for key in keys if key in COLUMNS}
        cells["seeds"] = f"{len(group.finished)}" + (f" ({failed} failed)" if failed else "")
        cells |= {"optimizer": _setup(group), "difference": _with_interval(*difference) if difference else UNDEFINED}
        table.append([name, *(getattr(group, part) for part in varying), *(cells[key] for key in keys)])
    return table


def _with_interval(mean: float, half: float | None) -> str:
    interval = "" if half is None else f" ({100 * (mean - half):+.2f} to {100 * (mean + half):+.2f})"
    return f"{100 * mean:+z.2f}{interval}"


def paper_columns(groups: Sequence[Group]) -> list[str]:
    """As many as fit one column of a two-column paper: the field's usual figures, with or without task labels."""
    has_labels = all("scenario" not in run["settings"] for group in groups for run in group.runs.values())
    return ["acc", "bwt", "inference_bytes"] if has_labels else ["acc", "average_incremental_acc", "forgetting"]


def title(group: Group, groups: Sequence[Group], with_protocol: bool = False) -> str:
    """A group's name in a paper's table or figure, such as "OSN (rho=0)".

    A borrowed router is mentioned even after a name that the user chose.
    """
    strategy, _, variant = group.strategy.partition("@")
    namesakes = {other.strategy.partition("@")[0] for other in groups if _title(other) == _title(group)}
    name = group.own_name or (_title(group) if len(namesakes) == 1 or strategy in catalog.STRATEGIES else strategy)
    notes = variant.split(",") if variant and not group.own_name else []
    if with_protocol and len({other.protocol for other in groups}) > 1 and group.protocol:
        notes.append(group.protocol)
    if _borrows_router(next(iter(group.runs.values()))) and "router" not in name.lower():
        notes.append("with STILPlus's router")
    return f"{name} ({', '.join(notes)})" if notes else name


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
        named = {pair.partition("=")[0] for pair in group.strategy.partition("@")[2].split(",")}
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


def _setup(group: Group) -> str:
    """What makes a comparison unequal, if anything does."""
    run = next(iter(group.runs.values()))
    settings = run["settings"]
    if "optimizer" not in settings or settings.get("strategy") == "prototypes":
        return UNDEFINED
    marks = ["one head"] * (settings.get("heads") == "one") + ["our router"] * _borrows_router(run)
    marks += ["untuned"] * (not is_tuned(run))
    return ", ".join([f"{settings['optimizer']} {settings.get('lr')}", *marks])


def _escaped(table: Sequence[Sequence[str]], escape: Callable[[str], str]) -> list[list[str]]:
    return [[escape(printable(cell)) for cell in row] for row in table]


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
    notes = [METRICS_NOTE] + [FWT_NOTE] * any(record["settings"].get("heads") == "per-task" for record in records)
    full = dict.fromkeys(
        r["strategy"]
        for r in records
        if any(share > 0.999 for share in r.get("fullness", {}).values())
        and not r.get("arguments", {}).get("top_k")  # STIL's tasks still learn in the open directions.
    )
    notes += [f"A layer has no room left under {', '.join(full)}: see layer_room.png."] if full else []
    return "\n".join([as_text(rows(group_runs(records))), "", *notes, *map(printable, failures)])


def markdown(table: Sequence[Sequence[str]]) -> str:
    head, *body = _escaped(table, lambda cell: re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", cell))
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body])


LONGEST_UNBROKEN_NAME = 14
LATEX_NOTE = r"% Needs \usepackage{booktabs}"
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, [ and * would be read as its arguments
    "*": "{*}",
    "±": r"$\pm$",
}


def latex(table: Sequence[Sequence[str]]) -> str:
    def escape(cell: str) -> str:
        return re.sub(r"(?<![^ (])-(?=\d)", "$-$", cell.translate(str.maketrans(_LATEX)))

    head, *body = (" & ".join(row) + r" \\" for row in _escaped(table, escape))
    names = r"p{6em}" if max(len(row[0]) for row in table) > LONGEST_UNBROKEN_NAME else "l"
    begin = rf"\begin{{tabular}}{{@{{}}{names}{'r' * (len(table[0]) - 1)}@{{}}}}"
    lines = [LATEX_NOTE, r"{\footnotesize\setlength{\tabcolsep}{4pt}%", begin, r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])


def as_csv(groups: Sequence[Group], reference: str) -> str:
    """Unrounded figures in the result file's units. A name that a spreadsheet would run gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    keys = _figures(groups)
    figures = [f"{key}_{part}" for key in keys for part in ("mean", "std")]
    last = ["acc_difference", "half_interval", "optimizer"]
    writer.writerow(["strategy", "benchmark", "protocol", "seeds", "failed", *figures, *last])
    for group, difference in zip(groups, differences(groups, reference), strict=True):
        texts = (group.strategy, group.benchmark, group.protocol, _setup(group))
        *names, setup = (re.sub(r"^(?=\s*[=+\-@])", "'", printable(text)) for text in texts)
        row: list[object] = [*names, len(group.finished), len(group.runs) - len(group.finished)]
        for values in map(group.values, keys):
            row += [fmean(values) if values else None, stdev(values) if len(values) > 1 else None]
        writer.writerow([*row, *(difference or (None, None)), setup])
    return text.getvalue()
