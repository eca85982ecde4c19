"""Fill the docs' tables and draw their pictures from the committed result files, and make the tutorial's notebook.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. NAME is a folder or a file under results/, a key of
DERIVED, or several folders joined by `+`. For folders, `| COLUMNS` may follow, and then `| STRATEGIES`, each with
spaces between them. With `<!-- short: NAME -->`, the table has fewer columns and no command.
"""

import inspect
import json
import re
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import avalanche_ext
from avalanche_ext.experiments import figures, tables
from avalanche_ext.experiments.config_files import read_config
from avalanche_ext.experiments.groups import Group, group_runs
from avalanche_ext.experiments.results import Record, read_results
from avalanche_ext.experiments.titles import with_row_names
from avalanche_ext.files import write_text

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
TUTORIAL = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r"(<!-- (table|short): ([^\n]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SHORT = ["seeds", "acc", "bwt", "train_seconds", "inference_bytes"]
WITH_LABELS = [*SHORT, "training_bytes", "difference"]
WITHOUT_LABELS = ["seeds", "acc", "router_acc", "acc_with_labels", "train_seconds", "inference_bytes", "training_bytes"]
REPRODUCES_WITHIN = 0.5
PICTURES = {
    "pmnist-methods+pmnist-ewc-gem+pmnist-lwf+pmnist": "accuracy_over_tasks",
    "femnist10-methods+femnist10": "accuracy_against_cost",
    "mixed": "similar_tasks",
}
IN_PICTURE = {"pmnist": ("stil", "osn", "stil+", "one", "naive", "ewc", "lwf", "gem")}  # More would hide each other.
# Flags that give a result's command back the settings it ran with, where its protocol has changed since.
REPEAT_WITH = {"pmnist": "--tune-seeds 1"}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def runs_of(names: str) -> list[Record]:
    return with_row_names([run for name in names.split("+") for run in read_results(RESULTS / name)])


def groups_of(names: str) -> list[Group]:
    return group_runs(runs_of(names))


def provenance(command: str, seeds: list[int], hardware: str) -> str:
    return f"\n`{command}`\n\n{'Seeds' if len(seeds) > 1 else 'Seed'} {', '.join(map(str, seeds))}. {hardware}.\n"


def predates_centring(run: Record) -> bool:
    """Whether one of the projecting methods ran under the defaults of version 0.3 or earlier."""
    return run["settings"]["strategy"] in ("stil", "gpm", "osn") and "centred" not in run.get("arguments", {})


def source_of(name: str) -> str:
    content = json.loads((RESULTS / name / "results.json").read_text())
    machines = dict.fromkeys(machine for run in content["runs"] for machine in run["hardware"].split("; "))
    repeat = f". For the same settings today, add `{REPEAT_WITH[name]}`" if name in REPEAT_WITH else ""
    if any(predates_centring(run) and run["settings"]["protocol"] == "quick" for run in content["runs"]):
        repeat += ". Measured under the defaults of version 0.3, which has no centred energy"
    return provenance(content["command"], content["config"]["seeds"], "; ".join(machines) + repeat)


def comparison(request: str, short: bool) -> str:
    (names,), columns, strategies = (part.split() for part in f"{request}||".split("|")[:3])
    groups = groups_of(names)
    groups = [group for strategy in strategies for group in groups if group.strategy == strategy] or groups
    has_labels = "scenario" not in next(iter(groups[0].runs.values()))["settings"]
    usual = SHORT if short else WITH_LABELS if has_labels else WITHOUT_LABELS
    # A column such as `-wsn` is the difference from that strategy.
    reference = next((column[1:] for column in columns if column.startswith("-")), "one")
    keys = ["difference" if column.startswith("-") else column for column in columns] or usual
    keys = [key for key in keys if key not in tables.COLUMNS or any(group.values(key) for group in groups)]
    is_paired = any(group.strategy == reference for group in groups)
    table = tables.markdown(tables.rows(groups, reference if is_paired else None, keys))
    return table if short else table + "".join(map(source_of, names.split("+")))


def measurement(name: str) -> str:
    content = json.loads((RESULTS / name).read_text())
    head = list(content["rows"][0])
    table = tables.markdown([head, *([str(row[key]) for key in head] for row in content["rows"])])
    return table + provenance(content["command"], content["seeds"], content["hardware"])


def against_published() -> tuple[list[list[str]], dict[str, list[str]]]:
    """A table with a row for each published figure that we have run and, by method, the streams that we have not."""
    ran = [group for path in sorted(RESULTS.glob("*/results.json")) for group in groups_of(path.parent.name)]
    by_experiment = {(group.protocol, group.benchmark, group.strategy): group for group in ran}
    rows = [["Stream", "Method", "Published ACC %", "Our ACC %", "Seeds", "Protocol", "Verdict", "Remark"]]
    not_run: dict[str, list[str]] = {}
    for protocol, streams in read_config(ROOT / "benchmarks" / "published.yaml").items():
        for stream, methods in streams.items():
            for method, (published, *remarks) in methods.items():
                group = by_experiment.get((protocol, stream, method))
                if not (values := group.values("acc") if group else []):
                    not_run.setdefault(method, []).append(f"`{stream}` ({published:.2f})")
                    continue
                verdict = "reproduces" if 100 * fmean(values) >= published - REPRODUCES_WITHIN else "falls short"
                ours, remark = tables.mean_and_deviation(values, 100, 2), " ".join(remarks)
                rows.append([stream, method, f"{published:.2f}", ours, str(len(values)), protocol, verdict, remark])
    return rows, not_run


def reproduction() -> str:
    rows, not_run = against_published()
    others = "; ".join(f"`{method}` on {', '.join(streams)}" for method, streams in not_run.items())
    return f"{tables.markdown(rows)}\nWe have not run these, whose published ACC is in brackets: {others}.\n"


def headline() -> str:
    """The two methods' own rows, with task labels."""
    head, *rows = against_published()[0]
    own = [row for row in rows if row[1].partition("@")[0] in ("stil", "osn") and "domain" not in row[0]]
    return tables.markdown([[*row[:5], row[-1]] for row in (head, *own)])


def mixed_by_kind() -> str:
    """A separate network passes 85% on permuted MNIST, and on no FEMNIST shard."""
    groups = {group.strategy: group for group in groups_of("mixed")}

    def means(strategy: str, permuted: bool) -> list[float]:
        return [
            fmean(
                value
                for value, separate in zip(run["accuracy_matrix"][-1], last_of_one[seed], strict=True)
                if (separate > 0.85) == permuted
            )
            for seed, run in groups[strategy].finished.items()
        ]

    last_of_one = {seed: run["accuracy_matrix"][-1] for seed, run in groups["one"].finished.items()}
    rows = [
        [name, *(tables.mean_and_deviation(means(name, kind), 100, 2) for kind in (False, True))] for name in groups
    ]
    return tables.markdown([["Strategy", "ACC % on FEMNIST tasks", "ACC % on permuted MNIST tasks"], *rows])


def argument_table() -> str:
    methods = ("STIL", "OSN", "STILPlus", "OSNPlus", "GPM", "WSN", "ONE", "TRGP", "CUBER", "SGP", "DFGP", "SupSup")
    takers: dict[tuple[str, str, str], list[str]] = {}
    for method in methods:
        strategy = getattr(avalanche_ext, method)
        declared = {
            **inspect.signature(avalanche_ext.ContinualStrategy).parameters,
            **inspect.signature(strategy).parameters,
        }
        for name, meaning in re.findall(r":param (\w+): (.*(?:\n +.*)*)", strategy.__doc__):
            takers.setdefault((name, repr(declared[name].default), " ".join(meaning.split())), []).append(method)
    rows = [
        f"| `{name}` | {'all' if len(of) == len(methods) else ', '.join(of)} | `{default}` | {meaning} |\n"
        for (name, default, meaning), of in sorted(takers.items())
    ]
    return "| Argument | Of | Default | Meaning |\n| --- | --- | --- | --- |\n" + "".join(rows)


DERIVED = {
    "reproduction": reproduction,
    "headline": headline,
    "mixed-by-kind": mixed_by_kind,
    "arguments": argument_table,
}


def filled(text: str) -> str:
    def fill(block: re.Match[str]) -> str:
        start, kind, name, end = block.groups()
        if name in DERIVED:
            return start + DERIVED[name]() + end
        return start + (measurement(name) if name.endswith(".json") else comparison(name, kind == "short")) + end

    return BLOCK.sub(fill, text)


def tutorial_notebook() -> str:
    """The tutorial page, with its Python blocks as code cells."""
    pieces = re.split(r"```python\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), flags=re.DOTALL)
    kinds = {"cell_type": "markdown"}, {"cell_type": "code", "execution_count": None, "outputs": []}
    cells = [
        kinds[index % 2] | {"metadata": {}, "source": piece.strip().splitlines(keepends=True)}
        for index, piece in enumerate(pieces)
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {"kernelspec": kernel}, "cells": cells}
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def draw_pictures() -> None:
    for names, picture in PICTURES.items():
        with tempfile.TemporaryDirectory() as folder:
            runs, name = runs_of(names), names.rpartition("+")[2]
            shown = [run for run in runs if name not in IN_PICTURE or run["strategy"] in IN_PICTURE[name]]
            figures.draw_all(group_runs(shown), Path(folder), ["png"])
            shutil.copy(Path(folder) / f"{picture}.png", ROOT / "docs" / "pictures" / f"{name}-{picture}.png")


if __name__ == "__main__":
    draw_pictures()
    write_text(TUTORIAL.with_suffix(".ipynb"), tutorial_notebook())
    for page in pages():
        write_text(page, filled(page.read_text(encoding="utf-8")))
