"""A paper's table: a row for each strategy, and a group of columns for each benchmark."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from avalanche_ext.experiments import tables
from avalanche_ext.experiments.groups import Group
from avalanche_ext.experiments.titles import title
from avalanche_ext.text import printable

LONGEST_UNBROKEN_NAME = 14
NOTE = r"% Needs \usepackage{booktabs}"
LOWER_IS_BETTER = ("forgetting", "train_seconds", "inference_bytes", "training_bytes", "cap")
NO_BEST = ("peak_memory",)  # On a CPU, rows differ in it by less than two runs of one row do.
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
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


def latex(groups: Sequence[Group], reference: str | None, keys: Sequence[str] | None) -> str:
    """Each protocol of a benchmark has columns of its own, so that only like is compared with like."""
    blocks: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        blocks.setdefault((group.benchmark, group.protocol), []).append(group)
    keys = [key for key in keys or _usual_columns(groups, len(blocks)) if key != "difference" or reference]
    cells = [_cells(block, groups, reference, keys) for block in blocks.values()]
    names = list(dict.fromkeys((group.strategy, title(group, groups)) for group in groups))
    head = ["Strategy", *(heading for headings, _ in cells for heading in headings)]
    is_long = max(len(title) for _, title in names) > LONGEST_UNBROKEN_NAME
    first, ragged = (f"p{{{8 if len(blocks) == 1 else 13}em}}", r"\raggedright ") if is_long else ("l", "")
    body = [
        [ragged + _escaped(name[1]), *(cell for own, rows in cells for cell in rows.get(name, ["--"] * len(own)))]
        for name in names
    ]
    return "\n".join(
        [
            NOTE,
            r"{\footnotesize\setlength{\tabcolsep}{4pt}%",
            rf"\begin{{tabular}}{{@{{}}{first}{'r' * (len(head) - 1)}@{{}}}}",
            r"\toprule",
            *(_benchmark_headings(list(blocks), [len(own) for own, _ in cells]) if len(blocks) > 1 else []),
            _line(head),
            r"\midrule",
            *map(_line, body),
            r"\bottomrule",
            r"\end{tabular}}",
            "",
        ]
    )


def _usual_columns(groups: Sequence[Group], benchmarks: int) -> list[str]:
    """As many as fit a paper: the field's usual figures, with or without task labels."""
    has_labels = all("scenario" not in run["settings"] for group in groups for run in group.runs.values())
    if benchmarks > 1:
        return ["acc", "bwt" if has_labels else "forgetting"]
    return ["acc", "bwt", "inference_bytes"] if has_labels else ["acc", "average_incremental_acc", "forgetting"]


def _cells(
    block: Sequence[Group], groups: Sequence[Group], reference: str | None, keys: Sequence[str]
) -> tuple[list[str], dict[tuple[str, str], list[str]]]:
    """One benchmark's headings, and its cells by row. Means that are printed alike share the best place."""
    keys = [key for key in keys if key not in tables.COLUMNS or any(group.values(key) for group in block)] or keys
    head, *body = (row[1:] for row in tables.rows(block, reference, keys, for_paper=True))
    shown = [list(map(_escaped, row)) for row in body]
    for column, key in enumerate(keys):
        measured = [at for at, group in enumerate(block) if key in tables.COLUMNS and group.values(key)]
        means = {at: float(body[at][column].split()[0]) for at in measured}
        best = (min if key in LOWER_IS_BETTER else max)(means.values(), default=None)
        is_comparable = (
            len(means) > 1 and key not in NO_BEST and (key != "fwt" or len(tables.fwt_definitions(block)) == 1)
        )
        for at in (at for at, mean in means.items() if mean == best and is_comparable):
            shown[at][column] = rf"\textbf{{{shown[at][column]}}}"
    names = ((group.strategy, title(group, groups)) for group in block)
    return list(map(_escaped, head)), dict(zip(names, shown, strict=True))


def _benchmark_headings(blocks: Sequence[tuple[str, str]], widths: Sequence[int]) -> list[str]:
    has_several = len({protocol for _, protocol in blocks}) > 1
    names = [f"{benchmark}, {protocol}" if has_several else benchmark for benchmark, protocol in blocks]
    spans = [rf"\multicolumn{{{width}}}{{c}}{{{_escaped(name)}}}" for name, width in zip(names, widths, strict=True)]
    rules = (rf"\cmidrule(l){{{start}-{end - 1}}}" for start, end in pairwise(accumulate(widths, initial=2)))
    return [_line(["", *spans]), "".join(rules)]


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escaped(text: str) -> str:
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", printable(text).translate(str.maketrans(_ESCAPES)))
