"""The papers' analyses: sensitivity, each task's accuracy, and one table over several benchmarks."""

import pytest

from avalanche_ext.experiments import figures
from avalanche_ext.experiments.cli import main
from avalanche_ext.experiments.groups import group_runs
from avalanche_ext.experiments.latex import latex
from tests.experiments.test_report import run
from tests.helpers.wandb_runs import read_runs


def test_sensitivity_has_a_panel_for_each_swept_setting_and_a_band_over_the_seeds():
    runs = [
        run(f"{name}@lr={lr},flip={flip}", seed, 0.5 + lr + 0.1 * seed + 0.2 * (name == "lwf"))
        for name in ("ewc", "lwf")
        for lr in (0.1, 0.001, 0.01)
        for flip in ("true", "false")[: 1 + (name == "ewc")]
        for seed in (0, 1)
    ]
    by_rate, by_flip = figures.sensitivity(group_runs([*runs, run("one", 0, 0.9)])).axes
    names = [text.get_text() for text in by_rate.get_legend().get_texts()]
    assert names == ["EWC (flip=true)", "EWC (flip=false)", "LwF (flip=true)"] and len(by_flip.lines) == 3
    assert by_rate.lines[2].get_xydata().flatten() == pytest.approx([0.001, 75.1, 0.01, 76, 0.1, 85])
    band = by_rate.collections[2].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((70.1, 90))
    assert figures.sensitivity(group_runs([run("ewc@lr=0.1", 0, 0.5), run("lwf@lr=0.2", 0, 0.5)])) is None


def test_each_tasks_accuracy_is_shown_when_learnt_and_at_the_end():
    record = run("naive", 0, 0.5) | {"accuracy_matrix": [[0.9, 0.1], [0.3, 0.7]]}
    panels = figures.accuracy_by_task(group_runs([record])).axes
    assert [list(panel.lines[0].get_ydata()) for panel in panels] == [[90, 70], [30, 70]]


def test_one_table_has_columns_for_each_benchmark_and_the_best_of_each_in_bold():
    first = [run("ewc", 0, 0.5), run("ewc", 1, 0.7), run("lwf", 0, 0.4) | {"train_seconds": 1}]
    second = [each | {"benchmark": "c_d"} for each in (run("lwf", 0, 0.9), run("gem", 0, 0.8))]
    lines = latex(group_runs(first + second), None, ["acc", "train_seconds"]).splitlines()
    assert r" & \multicolumn{2}{c}{b} & \multicolumn{2}{c}{c\_d} \\" in lines
    assert lines[lines.index(r"\midrule") + 1 :][:3] == [
        r"EWC & \textbf{60.00 $\pm$ 14.14} & 2.0 $\pm$ 0.0 & -- & -- \\",
        r"LwF & 40.00 & \textbf{1.0} & \textbf{90.00} & \textbf{2.0} \\",
        r"GEM & -- & -- & 80.00 & \textbf{2.0} \\",
    ]


def test_a_job_and_a_report_log_their_analyses_and_have_cap_and_peak_memory(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {"sensitivity": figures.sensitivity})
    _, runs = compare("--strategies wsn --sweep density=0.1,0.5 --evaluate learnt --split validation --wandb project")
    assert runs[0]["cap"] < runs[1]["cap"] and all(10**8 < each["peak_memory"] < 10**11 for each in runs)
    flags = ["--out", str(tmp_path / "report"), "--columns", "cap", "peak_memory", "--wandb", "project"]
    assert main(["report", str(tmp_path / "out"), *flags]) == 0
    assert (
        f"| {100 * runs[0]['cap']:.1f} | {runs[0]['peak_memory'] / 1e6:.0f} |"
        in (tmp_path / "report/table.md").read_text()
    )
    for folder in ("out", "report"):
        logged = read_runs(tmp_path / folder)["comparison on permuted-digits"]
        assert logged["pictures"][0].startswith("sensitivity") and r"\toprule" in logged["history"][0]["latex"]
        assert [row[0] for row in logged["tables"][0]] == ["wsn@density=0.1", "wsn@density=0.5"]


def test_a_figure_that_no_longer_applies_is_removed_only_if_it_is_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {"sensitivity": figures.sensitivity})
    swept = group_runs([run(f"ewc@lr={lr}", 0, 0.5) for lr in (1, 2)])
    ours, edited = figures.draw_all(swept, tmp_path, ["png", "pdf"])
    edited.write_text("edited")
    assert figures.draw_all(swept[:1], tmp_path, ["png", "pdf"]) == [] and edited.exists() and not ours.exists()
