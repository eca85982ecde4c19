"""Fill the docs' tables and draw their pictures from the committed result files, and make the tutorial's notebook.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. NAME is a folder or a file under results/, or a key of
DERIVED. For a folder, `| COLUMNS` may follow, and then `| STRATEGIES`, each with spaces between them.
With `<!-- short: NAME -->`, the table has no command. The table `hardware`
names the machines behind all the others on its page.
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
WITH_LABELS = ["acc", "bwt", "train_seconds", "inference_bytes", "training_bytes", "difference"]
WITHOUT_LABELS = ["acc", "router_acc", "acc_with_labels", "train_seconds", "inference_bytes", "training_bytes"]
REPRODUCES_WITHIN = 0.5
PICTURES = {"pmnist": "accuracy_over_tasks", "femnist10": "accuracy_against_cost", "mixed": "similar_tasks"}
IN_PICTURE = {"pmnist": ("stil", "osn", "stil+", "one", "naive", "ewc", "lwf", "gem")}  # More would hide each other.


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def runs_of(*folders: str) -> list[Record]:
    return with_row_names([run for name in folders for run in read_results(RESULTS / name)])


def groups_of(folder: str) -> list[Group]:
    return group_runs(runs_of(folder))


def source_of(folder: str) -> str:
    return f"\n`{json.loads((RESULTS / folder / 'results.json').read_text())['command']}`\n"


def hardware_of(text: str) -> str:
    """Of every result that the page shows."""
    machines: set[str] = set()
    for request in (block[3].partition(" ")[0] for block in BLOCK.finditer(text)):
        if request.endswith(".json"):
            machines.add(json.loads((RESULTS / request).read_text())["hardware"])
        elif request not in (*DERIVED, "hardware") or request == "reproduction":
            runs = runs_of(*paper_folders()) if request == "reproduction" else runs_of(request)
            machines.update(machine for run in runs for machine in run["hardware"].split("; "))
    return f"Measured on: {'; '.join(sorted(machines))}.\n"


def comparison(request: str, short: bool) -> str:
    (folder,), columns, strategies = (part.split() for part in f"{request}||".split("|")[:3])
    groups = groups_of(folder)
    groups = [group for strategy in strategies for group in groups if group.strategy == strategy] or groups
    has_labels = "scenario" not in next(iter(groups[0].runs.values()))["settings"]
    usual = WITH_LABELS if has_labels else WITHOUT_LABELS
    # A column such as `-wsn` is the difference from that strategy.
    reference = next((column[1:] for column in columns if column.startswith("-")), "one")
    keys = ["difference" if column.startswith("-") else column for column in columns] or usual
    keys = [key for key in keys if key not in tables.COLUMNS or any(group.values(key) for group in groups)]
    is_paired = any(group.strategy == reference for group in groups)
    table = tables.markdown(tables.rows(groups, reference if is_paired else None, keys))
    return table if short else table + source_of(folder)


def measurement(name: str) -> str:
    """A column with one value throughout is left to the text."""
    content = json.loads((RESULTS / name).read_text())
    head = [key for key, first in content["rows"][0].items() if any(row[key] != first for row in content["rows"])]
    table = tables.markdown([head, *([str(row[key]) for key in head] for row in content["rows"])])
    seeds = f", on the seeds {', '.join(map(str, content['seeds']))}" if content["seeds"][1:] else ""
    return f"{table}\n`{content['command']}`{seeds * ('--seeds' not in content['command'])}\n"


def paper_folders() -> list[str]:
    """The results that ran under a paper's protocol."""
    folders = [path.parent.name for path in sorted(RESULTS.glob("*/results.json"))]
    return [name for name in folders if any(run["settings"]["protocol"].endswith("-paper") for run in runs_of(name))]


def against_published() -> tuple[list[list[str]], dict[str, list[str]]]:
    """A table with a row for each published figure that we have run and, by method, the streams that we have not."""
    ran = [(folder, group) for folder in paper_folders() for group in groups_of(folder)]
    by_experiment = {(group.protocol, group.benchmark, group.strategy): (folder, group) for folder, group in ran}
    rows = [["Stream", "Method", "Published ACC %", "Our ACC %", "BWT", "Inference kB", "Result", "Remark"]]
    not_run: dict[str, list[str]] = {}
    for protocol, streams in read_config(ROOT / "benchmarks" / "published.yaml").items():
        for stream, methods in streams.items():
            for method, (published, *remarks) in methods.items():
                if (protocol, stream, method) not in by_experiment:
                    not_run.setdefault(method, []).append(f"`{stream}` ({published:.2f})")
                    continue
                folder, group = by_experiment[protocol, stream, method]
                falls_short = 100 * fmean(group.values("acc")) < published - REPRODUCES_WITHIN
                ours = [tables.mean_and_deviation(group.values(key), 100, 2) for key in ("acc", "bwt")]
                kilobytes = f"{fmean(group.values('inference_bytes')) / 1000:.0f}"
                remark = " ".join(["It falls short."] * falls_short + remarks)
                rows.append([stream, method, f"{published:.2f}", *ours, kilobytes, folder, remark])
    return rows, not_run


def reproduction() -> str:
    rows, not_run = against_published()
    others = "; ".join(f"`{method}` on {', '.join(streams)}" for method, streams in not_run.items())
    table = tables.markdown(rows)
    for folder in {row[6] for row in rows[1:]}:
        table = table.replace(f"| {folder} |", f"| [{folder}](../benchmarks/results/{folder}/results.json) |")
    return f"{table}\nNot run, with the published ACC: {others}.\n"


def headline() -> str:
    """The two methods' own rows, with task labels."""
    head, *rows = against_published()[0]
    own = [row for row in rows if row[1].partition("@")[0] in ("stil", "osn") and "domain" not in row[0]]
    return tables.markdown([[*row[:5], row[-1]] for row in (head, *own)])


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

    def listed(of: list[str]) -> str:
        named = [method for method in of if "GPM" not in of or method not in ("TRGP", "CUBER", "SGP", "DFGP")]
        return "all" if len(of) == len(methods) else ", ".join(named)

    rows = [
        f"| `{name}` | {listed(of)} | `{default}` | {meaning} |\n"
        for (name, default, meaning), of in sorted(takers.items())
    ]
    return "| Argument | Of | Default | Meaning |\n| --- | --- | --- | --- |\n" + "".join(rows)


DERIVED = {
    "reproduction": reproduction,
    "headline": headline,
    "arguments": argument_table,
}


def filled(text: str) -> str:
    def fill(block: re.Match[str]) -> str:
        start, kind, name, end = block.groups()
        if name == "hardware":
            return start + hardware_of(text) + end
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
    for name, picture in PICTURES.items():
        with tempfile.TemporaryDirectory() as folder:
            shown = [run for run in runs_of(name) if name not in IN_PICTURE or run["strategy"] in IN_PICTURE[name]]
            figures.draw_all(group_runs(shown), Path(folder), ["png"])
            shutil.copy(Path(folder) / f"{picture}.png", ROOT / "docs" / "pictures" / f"{name}-{picture}.png")


if __name__ == "__main__":
    draw_pictures()
    write_text(TUTORIAL.with_suffix(".ipynb"), tutorial_notebook())
    for page in pages():
        write_text(page, filled(page.read_text(encoding="utf-8")))
