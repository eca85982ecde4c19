"""Merge result files into tables and figures for a paper."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from avalanche_ext.errors import InputError, unknown
from avalanche_ext.experiments import figures, tables, tracking
from avalanche_ext.experiments.groups import group_runs, unequal_conditions
from avalanche_ext.experiments.latex import latex
from avalanche_ext.experiments.outputs import write_own_text
from avalanche_ext.experiments.results import is_plain_one, read_results, with_fwt_vs_one
from avalanche_ext.experiments.titles import with_row_names
from avalanche_ext.text import printable


def report(
    sources: Sequence[Path],
    out: Path,
    reference: str | None,
    columns: Sequence[str] | None = None,
    rows: Sequence[str] | None = None,
    project: str | None = None,
) -> None:
    """Each of `rows` is a strategy as `compare` was given it, and may go on with `:` and the row's name."""
    for column in columns or ():
        if column not in (known := [*tables.COLUMNS, *tables.OTHER_COLUMNS]):
            raise unknown("column", column, known)
    if project is not None:
        tracking.require_login(project, out)
    records = with_row_names(with_fwt_vs_one([run for source in sources for run in read_results(source)]))
    chosen = dict(_strategy_and_name(row, {record["strategy"] for record in records}) for row in rows or ())
    if chosen:
        records = [record for strategy in chosen for record in records if record["strategy"] == strategy]
    groups = group_runs(records, own_names=chosen)
    names = [group.strategy for group in groups]
    if not names:
        raise InputError("These files hold no run that has ended. Give a folder that `compare` wrote.")
    ones = (r["strategy"] for r in records if is_plain_one(r["strategy"], r["settings"].get("strategy")))
    reference = reference or next(ones, names[0])
    if reference not in names:
        raise unknown("reference", reference, set(names))
    table, notes = tables.rows(groups, reference, columns), tables.notes(groups, "fwt" in (columns or ["fwt"]))
    try:
        write_own_text(
            out / "table.md", tables.markdown(table) + "".join(f"\n{tables.as_markdown(n)}\n" for n in notes)
        )
        write_own_text(out / "table.tex", latex(groups, reference, columns))
        write_own_text(out / "table.csv", tables.as_csv(groups, reference))
        benchmarks, pictures = list(dict.fromkeys(group.benchmark for group in groups)), []
        for number, benchmark in enumerate(benchmarks, 1):
            prefix = f"{number}-{re.sub(r'[^A-Za-z0-9+-]', '_', benchmark)[:60]}-" if len(benchmarks) > 1 else ""
            own = [group for group in groups if group.benchmark == benchmark]
            pictures += figures.draw_all(own, out, ["pdf", "png"], prefix)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    print(tables.as_text(table), "", *map(printable, notes), f"Tables and figures are in {out}.", sep="\n")
    if project is not None:
        tracking.log_comparison(project, out, groups, pictures)
    if unequal := unequal_conditions(groups):
        print(f"Warning: the rows differ in {', '.join(unequal)}, so they may not be comparable.", file=sys.stderr)


def _strategy_and_name(row: str, strategies: set[str]) -> tuple[str, str]:
    """An import path may hold a colon too, so the longest strategy that fits wins."""
    for strategy in sorted(strategies, key=len, reverse=True):
        if row == strategy or row.startswith(f"{strategy}:"):
            return strategy, row[len(strategy) + 1 :].strip()
    raise unknown("row", row.partition(":")[0], strategies)
