import csv
import json
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from avalanche_ext.experiments import figures, tables
from avalanche_ext.experiments.cli import main
from avalanche_ext.experiments.groups import group_runs
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.results import failed_record
from avalanche_ext.experiments.settings import Job
from avalanche_ext.experiments.titles import title
from tests.helpers import FIXTURES

AWKWARD = r"=a|b_c & 5% $x^2$ <i>\input{y} [z]*"


def run(strategy, seed, acc, **settings):
    figures = {"acc": acc, "bwt": 0.0, "fwt": None, "fwt_vs_one": None, "train_seconds": 2.0}
    figures |= {"inference_bytes": 1000, "training_bytes": 2000, "accuracy_matrix": [[acc, 0.1], [acc, acc]]}
    return {
        "strategy": strategy,
        "benchmark": "b",
        "seed": seed,
        "settings": {"protocol": "quick", "seed": seed, **settings},
        **figures,
    }


@pytest.fixture
def report(tmp_path):
    def make(*files, flags=()):
        for index, runs in enumerate(files):
            (tmp_path / f"{index}.json").write_text(
                runs if isinstance(runs, str) else json.dumps({"format": 1, "runs": runs})
            )
        return main(
            [
                "report",
                *(str(tmp_path / f"{index}.json") for index in range(len(files))),
                "--out",
                str(tmp_path),
                *flags,
            ]
        )

    return make


def test_means_deviations_and_paired_intervals_by_hand(report, tmp_path):
    ones = [run("one", seed, acc) for seed, acc in enumerate((0.5, 0.6, 0.7))]
    ours = [run("ours", seed, acc) for seed, acc in enumerate((0.51, 0.62, 0.73))]
    assert report(ones + ours[:1], ours) == 0
    # Differences of 1, 2 and 3 points: 2 ± 4.303 / √3.
    figures = "62.00 ± 11.00 | 0.00 ± 0.00 | n/a | 2.00 ± 1.00 | 62.00 ± 11.00 | 0.00 ± 0.00 | 2.0 ± 0.0 | 1 | 2"
    assert f"| ours | 3 | {figures} | n/a | +2.00 (-0.48 to +4.48) |" in (tmp_path / "table.md").read_text()
    row = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))[1]
    assert (float(row["acc_mean"]), row["fwt_mean"]) == (pytest.approx(0.62), "")
    assert (tmp_path / "accuracy_matrices.pdf").read_bytes().startswith(b"%PDF")


def test_names_stay_text_in_every_format(report, tmp_path):
    assert report([run(AWKWARD, 0, 0.5), run("_one", 0, 0.6)]) == 0
    tokens = MarkdownIt().enable("table").parse((tmp_path / "table.md").read_text())
    assert [AWKWARD] in [[child.content for child in token.children] for token in tokens if token.children]
    assert list(csv.reader((tmp_path / "table.csv").read_text().splitlines()))[1][0] == f"'{AWKWARD}"
    escaped = r"=a\textbar{}b\_c \& 5\% \$x\textasciicircum{}2\$ "
    escaped += r"\textless{}i\textgreater{}\textbackslash{}input\{y\} {[}z]{*} &"
    assert escaped in (tmp_path / "table.tex").read_text()


def test_columns_and_rows_are_chosen_and_named(report, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    runs = [run("one", 0, 0.5), run("my.code:Method", 0, 0.6), run("ewc", 0, 0.4)]
    assert report(runs, flags=["--columns", "forgetting", "acc", "--rows", "my.code:Method:Ours: new", "one"]) == 0
    rows = ["| Ours: new | 0.00 | 60.00 |", "| one | 0.00 | 50.00 |"]
    assert (tmp_path / "table.md").read_text().splitlines()[2:] == rows
    assert (
        "Ours: new & \\textbf{0.00} & \\textbf{60.00} \\\\\nONE & \\textbf{0.00} & 50.00"
        in (tmp_path / "table.tex").read_text()
    )
    assert report(runs, flags=["--columns", "accuracy"]) == report(runs, flags=["--rows", "lwf"]) == 2
    assert "accuracy" in (errors := capsys.readouterr().err) and "lwf" in errors


def test_figures_and_the_latex_table_give_rows_the_same_names(report, tmp_path, monkeypatch):
    legends = []

    def draw(groups):
        legends.extend(
            text.get_text().replace("\n", " ") for text in figures.accuracy_over_tasks(groups).legends[0].get_texts()
        )

    monkeypatch.setattr(figures, "FIGURES", {"lines": draw})
    strategies = ["osn@rho=0", "stil+", "old.Method", "new.Method", "mine.Other"]
    rows = ["osn@rho=0", "stil+:Ours", *strategies[2:]]
    assert report([run(name, 0, 0.5) for name in strategies], flags=["--rows", *rows]) == 0
    assert legends == ["OSN (rho=0, kept directions)", "Ours", "old.Method", "new.Method", "Other"]
    lines = (tmp_path / "table.tex").read_text().splitlines()
    assert [line.partition(" & ")[0].removeprefix(r"\raggedright ") for line in lines if " & " in line][1:] == legends


def test_the_row_osn_is_the_whole_method(report, tmp_path, monkeypatch):
    def planned(**job):
        return {run.label: run.arguments for run in plan_runs(Job(**{"strategies": ["osn"], **job}))}

    for protocol, benchmark in (("quick", "permuted-digits"), ("quick", "cifar100"), ("osn-paper", "pmnist")):
        (arguments,) = planned(protocol=protocol, benchmark=benchmark).values()
        assert arguments["rho"] > 0 and arguments["mixup_weight"] > 0 and arguments["ascent_every"] == 1
    assert list(planned(set={"rho": 0, "mixup_weight": 0})) == ["osn@rho=0,mixup_weight=0"]
    assert list(planned(set={"rho": 0}, strategies=["osn@rho=0.1", "osn@rho=0"])) == ["osn@rho=0.1", "osn@rho=0"]
    monkeypatch.setattr(figures, "FIGURES", {})
    assert report([run("osn", 0, 0.5, options={"rho": 0, "mixup_weight": 0})]) == 0
    assert r"| osn@rho=0,mixup\_weight=0 |" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(
    ("strategy", "given", "label", "name"),
    [
        ("stil", {}, "stil", "STIL (centred, calibrated)"),
        ("stil", {"centred": False, "similarity_rule": "printed"}, "stil", "STIL"),
        (
            "stil",
            {"centred": False, "layer_wise": "false"},
            "stil@layer_wise=false",
            "STIL (layer_wise=false, calibrated)",
        ),
        ("osn", {"centred": False, "kept_directions": 0, "energy": None}, "osn@energy=none", "OSN (energy=none)"),
        ("avalanche_ext.GPM", {}, "avalanche_ext.GPM", "GPM (centred)"),
        ("ewc", {"mode": "online"}, "ewc@mode=online", "EWC (mode=online)"),
        ("one", {"warm_start": True}, "one@warm_start=true", "ONE (warm_start=true)"),
    ],
)
def test_a_rows_name_shows_where_it_departs_from_its_paper(strategy, given, label, name):
    (planned,) = plan_runs(Job(strategies=[strategy], set=given))
    groups = group_runs([failed_record(planned, "")])
    assert (planned.label, title(groups[0], groups)) == (label, name)


@pytest.mark.parametrize("protocol", ["stil-paper", "osn-paper"])
def test_the_papers_protocols_keep_the_printed_rule_and_have_no_router(protocol):
    for planned in plan_runs(Job(benchmark="pmnist", protocol=protocol, strategies=["stil", "gpm", "osn"])):
        assert planned.arguments["centred"] is planned.arguments["infer_task"] is False


def test_a_narrow_terminal_gets_every_column_in_blocks_that_fit(monkeypatch):
    table = tables.rows(group_runs([run("one", 0, 0.5), run("stil+", 0, 0.6)]))
    monkeypatch.setenv("COLUMNS", "500")
    wide = tables.as_text(table).splitlines()
    monkeypatch.setenv("COLUMNS", "60")
    narrow = tables.as_text(table).splitlines()
    assert len(wide) == 3 and max(map(len, narrow)) <= 60 < len(wide[0])
    assert "FWT" in table[0] and "FWT" not in wide[0].replace("FWT vs ONE", "")
    for name, *cells in map(str.split, wide):
        assert [cell for line in narrow if line.startswith(name) for cell in line.split()[1:]] == cells


def test_layers_that_found_the_same_similar_tasks_share_a_panel():
    long = "encoder.layer.2.attention.query.base"
    found = {"0": {long: [], "b": [], "c": []}, "1": {long: [0], "b": [], "c": [0]}}
    figure = figures.similar_tasks(group_runs([run("stil", 0, 0.5) | {"similar_tasks": found}]))
    panels = [(panel.get_title(), panel.images[0].get_array()[1, 0] == 1) for panel in figure.axes]
    assert panels == [("Layer encoder.layer.2.\nattention.query.base and\n1 more", True), ("Layer b", False)]


@pytest.mark.parametrize(
    ("changed", "is_tuned"),
    [
        ({}, True),
        ({"model": "facebook/dinov2-small"}, False),
        ({"epochs": 1}, False),
        ({"set": {"batch_size": 8}}, False),
        ({"set": {"schedule": "constant"}}, False),
    ],
)
def test_the_protocols_settings_count_as_tuned_only_on_its_own_network_and_schedule(changed, is_tuned):
    (planned,) = plan_runs(Job(benchmark="cifar100", scenario="class", strategies=["stil+"], **changed))
    record = run("stil+", 0, 0.5) | {"benchmark": "cifar100", "settings": planned.model_dump()}
    assert tables.rows(group_runs([record]), keys=["optimizer"])[1][1].endswith("untuned") != is_tuned


def test_a_row_says_when_our_router_chose_its_tasks(report, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    runs = [run(name, 0, 0.5, scenario="class", options={"infer_task": True}) for name in ("osn", "stil+")]
    report(runs := [each | {"settings": each["settings"] | {"strategy": each["strategy"]}} for each in runs])
    table = (tmp_path / "table.tex").read_text()
    assert "OSN (kept directions, with STILPlus's router) &" in table and "STILPlus &" in table and "AIA" in table
    report(runs, flags=["--rows", "osn:Sparse", "stil+:Ours"])
    table = (tmp_path / "table.tex").read_text()
    assert "Sparse (with STILPlus's router) &" in table and "Ours &" in table


@pytest.mark.parametrize(
    ("name", "settings", "warning"),
    [
        ("lwf", {"shots": [5]}, "differ in shots"),
        ("lwf", {"model": "convnet"}, "differ in model"),
        ("lwf@model=convnet", {"model": "convnet"}, None),
        ("lwf", {"lr": 0.5}, None),
    ],
)
def test_rows_from_different_experiments_get_a_warning(name, settings, warning, report, monkeypatch, capsys):
    monkeypatch.setattr(figures, "FIGURES", {})
    assert report([run("naive", 0, 0.5)], [run(name, 0, 0.6, **settings)]) == 0
    errors = capsys.readouterr().err
    assert warning in errors if warning else not errors


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no LaTeX")
@pytest.mark.parametrize("second", ["b", AWKWARD])
def test_the_latex_table_compiles(second, report, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    report([run(AWKWARD, 0, 0.5) | {"benchmark": second}, run("[one]", 0, 0.6), run("[one]", 1, 0.7)])
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    assert subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([run("one", 1, 0.5, epochs=9)], "protocols differ in epochs (3 and 9)"),
        ([run("one", 0, 0.6, epochs=3)], "two different results for seed 0"),
        ([run("one", 1, "0.5", epochs=3)], "not a number"),
        ('{"format": 2, "runs": []}', "newer format"),
        ('{"format": 1, "runs": [', "cut short"),
    ],
)
def test_what_cannot_be_merged_is_refused(report, tmp_path, capsys, second, message):
    assert report([run("one", 0, 0.5, epochs=3)], second) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "table.md").exists()


def test_a_result_file_of_format_1_is_reported_whole(tmp_path):
    assert main(["report", str(FIXTURES / "results-1.json"), "--out", str(tmp_path)]) == 0
    assert len((tmp_path / "table.md").read_text().partition("\n\n")[0].splitlines()) == 2 + 3
    assert {path.stem for path in tmp_path.glob("*.png")} == set(figures.FIGURES) - {"sensitivity"}
