"""Runs, averaged over seeds, as tables. Names come from users, so each format escapes them."""

import csv
import io
import re
import shutil
import sys
from collections.abc import Sequence
from statistics import fmean, stdev

from avalanche_ext.experiments.groups import Group, differences, group_runs
from avalanche_ext.experiments.planning import is_tuned, variant_name
from avalanche_ext.experiments.results import FIGURES, Record, is_finished, is_separate
from avalanche_ext.experiments.titles import additions, borrows_router, has_one_head, title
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


def _figures(groups: Sequence[Group]) -> list[str]:
    return [key for key in COLUMNS if key in FIGURES or any(group.values(key) for group in groups)]


def _usual_figures(groups: Sequence[Group]) -> list[str]:
    repeats_fwt = all(group.values("fwt") == group.values("fwt_vs_one") for group in groups)
    return [key for key in _figures(groups) if key not in (*ON_REQUEST, *["fwt_vs_one"] * repeats_fwt)]


def _setup(group: Group) -> str:
    """What makes a comparison unequal, if anything does."""
    run = group.first_run
    settings = run["settings"]
    if "optimizer" not in settings or settings.get("strategy") == "prototypes":
        return UNDEFINED
    remarks = ["one head"] * has_one_head(run) + ["our router"] * borrows_router(run)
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


def notes(groups: Sequence[Group], shows_fwt: bool = True) -> list[str]:
    """What a reader must know to trust the table."""
    firsts = [(group, next(iter(group.finished.values()))) for group in groups if group.finished]
    lines = []
    for group, _ in firsts:
        if added := additions(group):
            name = group.strategy.partition("@")[0]
            published = variant_name(name, {key: value for each in added.values() for key, value in each.items()})
            lines.append(f"{name} has our additions ({', '.join(added)}). Without them it is {published}.")
    for group, run in firsts:
        used = run["settings"] | run.get("arguments", {})
        if edges := ", ".join(f"{key}={used.get(key)}" for key in run.get("at_edge", ())):
            lines.append(f"{group.strategy} on {group.benchmark} won at the edge of a range: {edges}. See --search.")
    if len(counts := {run["trials"] for _, run in firsts if "trials" in run}) > 1:
        fewer = [f"{g.strategy} ({run['trials']})" for g, run in firsts if run.get("trials", max(counts)) < max(counts)]
        lines.append(f"These rows had fewer than {max(counts)} trials: {', '.join(fewer)}.")
    if lacking := [group.strategy for group, run in firsts if shows_fwt and _lacks_fwt(run)]:
        fix = "run compare without --evaluate learnt, which also trains the separate networks that FWT may need"
        lines.append(f"FWT is missing for {', '.join(dict.fromkeys(lacking))}. For it, {fix}.")
    return list(dict.fromkeys(lines))


def _lacks_fwt(run: Record) -> bool:
    matrix = run["accuracy_matrix"]
    return run.get("fwt") is None and len(matrix) > 1 and matrix[0][0] is not None and not is_separate(run)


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
        writer.writerow([*row, *(difference or (None, None)), setup, "".join(fwt_definitions([group]))])
    return text.getvalue()
