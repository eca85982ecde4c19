"""The job keeps users' files, and treats users' strategies as it treats ours."""

import os

import pytest

from avalanche_ext.experiments import cli, outputs, runner, tracking
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.settings import Job
from tests.helpers import FIXTURES

JOB = "--strategies naive"


def test_a_users_config_stays_and_ours_is_rewritten_in_its_own_place(compare, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "config.yaml").write_text("mine: 1\n")
    for seed in (0, 1):
        assert compare(f"{JOB} --seeds {seed}")[0] == 0
    assert (out / "config.yaml").read_text() == "mine: 1\n"
    assert sorted(path.name for path in out.glob("*.yaml")) == ["config.1.yaml", "config.yaml"]
    assert "- 1" in (out / "config.1.yaml").read_text() and "ours is config.1.yaml" in capsys.readouterr().err


@pytest.mark.parametrize("edited", [False, True])
def test_a_folder_of_an_earlier_version_is_recognised_unless_its_config_was_edited(edited, compare, tmp_path):
    compare(JOB)
    (tmp_path / "out" / outputs.CHECKSUMS).unlink()
    with (tmp_path / "out" / "config.yaml").open("a") as file:
        file.write("# my note\n" * edited)
    compare(JOB)
    assert (tmp_path / "out" / "config.1.yaml").exists() == edited


def test_somebody_elses_results_file_stops_the_job_before_it_trains(compare, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "results.json").write_text('{"runs": "mine"}')
    assert compare(JOB) == (2, "mine")
    assert "was not written by this command" in capsys.readouterr().err and not (out / "runs").exists()


def test_a_report_keeps_a_table_that_was_edited(tmp_path, monkeypatch):
    monkeypatch.setattr("avalanche_ext.experiments.figures.FIGURES", {})
    command = ["report", str(FIXTURES / "results-1.json"), "--out", str(tmp_path)]
    cli.main(command)
    (tmp_path / "table.tex").write_text(edited := (tmp_path / "table.tex").read_text() + "% for the paper\n")
    cli.main(command)
    assert (tmp_path / "table.tex").read_text() == edited
    assert sorted(path.name for path in tmp_path.glob("table*")) == [
        "table.1.tex",
        "table.csv",
        "table.md",
        "table.tex",
    ]


def test_a_strategy_named_by_its_import_path_gets_just_the_settings_that_it_takes():
    strategies = ["stil+", "avalanche_ext.WSN", "avalanche.training.Naive"]
    runs = plan_runs(Job(strategies=strategies, scenario="class", set={"router_size": 50}))
    assert [run.options for run in runs] == [{"infer_task": True, "router_size": 50}] * 2 + [{}]


def test_running_out_of_memory_on_resuming_keeps_the_checkpoint(compare, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(runner, "SAVE_AFTER_SECONDS", 0)
    monkeypatch.setenv("TASK_LOG", str(log := tmp_path / "log"))
    log.write_text("")
    job = "--strategies tests.helpers.own_code.interrupted --tasks 3"
    assert compare(job)[0] == 130
    with monkeypatch.context() as patch:
        patch.setattr("avalanche_ext.serving.files.load_tree", out_of_memory)
        assert compare(job)[0] == 1
    assert compare(job)[0] == 0 and log.read_text() == "0112"


def test_wandb_starts_with_its_folders_set(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if key != "WANDB_CACHE_DIR"})
    monkeypatch.setattr(tracking.wandb, "setup", lambda: seen.append(os.environ.get("WANDB_CACHE_DIR")) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tracking.require_login("project", tmp_path)
    assert seen == [str(tmp_path / "wandb")]
