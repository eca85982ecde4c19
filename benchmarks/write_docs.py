"""Fill the docs' tables and draw their pictures from the committed result files.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. NAME is a folder or a file under results/, or a key
of DERIVED. With `<!-- short: NAME -->`, it has fewer columns and no command.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import orderings
import targets

from avalanche_ext.experiments import figures, tables
from avalanche_ext.experiments.config_files import read_config
from avalanche_ext.experiments.results import read_results
from avalanche_ext.files import write_text

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
BLOCK = re.compile(r"(<!-- (table|short): (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
SHORT = ("acc", "bwt", "train_seconds", "inference_bytes")
REPRODUCES_WITHIN = 0.5
PICTURES = {"femnist10": "accuracy_against_cost", "mixed": "similar_tasks"}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def groups_of(name: str) -> list[tables.Group]:
    return tables.group_runs(read_results(RESULTS / name))


def provenance(command: str, seeds: list[int], hardware: str) -> str:
    return f"\n`{command}`\n\nSeeds {', '.join(map(str, seeds))}. {hardware}.\n"


def comparison(name: str, short: bool) -> str:
    groups = groups_of(name)
    if short:
        return tables.markdown(tables.rows(groups, keys=SHORT))
    content = json.loads((RESULTS / name / "results.json").read_text())
    paired = len(content["config"]["seeds"]) > 1 and any(group.strategy == "one" for group in groups)
    keys = [key for key in tables.COLUMNS if any(group.values(key) for group in groups)]
    table = tables.markdown(tables.rows(groups, "one" if paired else None, keys))
    machines = dict.fromkeys(machine for run in content["runs"] for machine in run["hardware"].split("; "))
    return table + provenance(content["command"], content["config"]["seeds"], "; ".join(machines))


def measurement(name: str) -> str:
    content = json.loads((RESULTS / name).read_text())
    head = list(content["rows"][0])
    table = tables.markdown([head, *([str(row[key]) for key in head] for row in content["rows"])])
    return table + provenance(content["command"], content["seeds"], content["hardware"])


def published_and_ours() -> Iterator[tuple[str, str, dict[str, float], targets.Groups]]:
    """Each protocol and stream that has published figures, with them and with whatever we ran there."""
    ran = [group for path in sorted(RESULTS.glob("*/results.json")) for group in groups_of(path.parent.name)]
    for protocol, streams in read_config(ROOT / "benchmarks" / "published.yaml").items():
        for stream, figures_by_method in streams.items():
            ours = {group.strategy: group for group in ran if (group.protocol, group.benchmark) == (protocol, stream)}
            yield protocol, stream, figures_by_method, ours


def reproduction() -> str:
    rows = [["Stream", "Method", "Protocol", "Published", "Ours", "Seeds", "Verdict"]]
    commands = ["Command"]
    for protocol, stream, methods, groups in published_and_ours():
        for method, published in methods.items():
            values = groups[method].values("acc") if method in groups else []
            close = values and 100 * fmean(values) >= published - REPRODUCES_WITHIN
            verdict = "reproduces" if close else "falls short" if values else "not run"
            ours = tables.mean_and_deviation(values, 100, 2)
            precision = groups[method].runs[0]["settings"]["precision"] if values else "float32"
            shown, flag = ("", "") if precision == "float32" else (f", {precision}", f" --precision {precision}")
            rows.append([stream, method, protocol + shown, f"{published:.2f}", ours, str(len(values)), verdict])
            command = f"avalanche-ext compare --benchmark {stream} --protocol {protocol} --strategies {method}{flag}"
            commands.append(f"`{command}`")
    commands.insert(1, "---")
    return "".join(
        f"{line} {cell} |\n" for line, cell in zip(tables.markdown(rows).splitlines(), commands, strict=True)
    )


def by_strategy(name: str) -> targets.Groups:
    return {group.strategy: group for group in groups_of(name)}


def quick_targets() -> str:
    checks = {stream: targets.checks(stream, by_strategy(name)) for stream, name in targets.FOLDERS.items()}
    return targets.table(["Stream", "stil+"], checks)


def paper_targets() -> str:
    checks = {
        f"{stream}, {protocol}": targets.paper_checks(protocol, groups, published)
        for protocol, stream, published, groups in published_and_ours()
    }
    return targets.table(["Experiment", "Check"], checks)


DERIVED = {
    "reproduction": reproduction,
    "targets": quick_targets,
    "paper-targets": paper_targets,
    "orderings": lambda: orderings.table(by_strategy),
    "mixed-by-kind": lambda: targets.mixed_by_kind(by_strategy("mixed")),
}


def filled(text: str) -> str:
    def fill(block: re.Match[str]) -> str:
        start, kind, name, end = block.groups()
        if name in DERIVED:
            return start + DERIVED[name]() + end
        return start + (measurement(name) if name.endswith(".json") else comparison(name, kind == "short")) + end

    return BLOCK.sub(fill, text)


def draw_pictures() -> None:
    for name, picture in PICTURES.items():
        with tempfile.TemporaryDirectory() as folder:
            figures.draw_all(read_results(RESULTS / name), Path(folder), ["png"])
            shutil.copy(Path(folder) / f"{picture}.png", ROOT / "docs" / "pictures" / f"{name}-{picture}.png")


if __name__ == "__main__":
    draw_pictures()
    for page in pages():
        write_text(page, filled(page.read_text(encoding="utf-8")))
