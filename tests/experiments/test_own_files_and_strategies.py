"""The job keeps users' files, and treats users' strategies as it treats ours."""

import os

import pytest
import torch

from avalanche_ext.experiments import cli, outputs, runner, tracking
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.settings import Job
from tests.helpers import FIXTURES, blobs, own_code

JOB = "--strategies naive"


def test_a_users_config_stays_and_ours_is_rewritten_in_its_own_place(compare, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "config.yaml").write_text("mine: 1\n")
    for seed in (0, 1):
        assert compare(f"{JOB} --seeds {seed}")[0] == 0
    assert (out / "config.yaml").read_text() == "mine: 1\n"
    assert sorted(path.name for path in out.glob("*.yaml")) == ["config.1.yaml", "config.yaml"]
    assert "- 1" in (out / "config.1.yaml").read_text() and "ours is config.1.yaml" in capsys.readouterr().err


def test_somebody_elses_results_file_stops_the_job_before_it_trains(compare, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "results.json").write_text('{"runs": "mine"}')
    assert compare(JOB) == (2, "mine")
    assert "was not written by this command" in capsys.readouterr().err and not (out / "runs").exists()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_report_keeps_a_table_that_was_edited(has_checksums, tmp_path, monkeypatch):
    monkeypatch.setattr("avalanche_ext.experiments.figures.FIGURES", {})
    command = ["report", str(FIXTURES / "results-1.json"), "--out", str(tmp_path)]
    cli.main(command)
    (tmp_path / "table.tex").write_text(edited := (tmp_path / "table.tex").read_text() + "% for the paper\n")
    if not has_checksums:
        (tmp_path / outputs.CHECKSUMS).unlink()
    cli.main(command)
    assert (tmp_path / "table.tex").read_text() == edited
    renamed = ["table.1.tex"] if has_checksums else ["table.1.csv", "table.1.md", "table.1.tex"]
    assert sorted(path.name for path in tmp_path.glob("table.1*")) == renamed


@pytest.mark.parametrize(
    ("job", "labels"),
    [
        ("{strategies: [stil+, one], set: {similarity_threshold: 0.1}}", ["stil+", "one"]),
        (
            "{strategies: ['stil+@similarity_threshold=1,blend=no', stil+@similarity_threshold=1]}",
            ["stil+@blend=false", "stil+"],
        ),
        ("{strategies: [stil+, stil], sweep: {similarity_threshold: [1]}}", ["stil+", "stil@similarity_threshold=1"]),
    ],
)
def test_a_jobs_file_may_still_set_the_argument_that_did_nothing(job, labels, tmp_path):
    (path := tmp_path / "job.yaml").write_text(job)
    assert [
        run.label for run in plan_runs(cli.read_job(cli._parser().parse_args(["compare", "--config", str(path)])))
    ] == labels


def test_a_strategy_named_by_its_import_path_gets_just_the_settings_that_it_takes():
    strategies = ["stil+", "avalanche_ext.OSNPlus", "avalanche.training.Naive"]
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


@pytest.mark.parametrize("changed", ["nothing", "an input", "a label", "a weight"])
def test_a_run_is_reused_only_if_all_its_data_and_weights_are_the_same(changed, compare, tmp_path, monkeypatch):
    def key():
        torch.save(samples, tmp_path / "data")
        torch.save(weights, tmp_path / "weights")
        own = "--benchmark tests.helpers.own_code.stored_benchmark --model tests.helpers.own_code.stored_model"
        return compare(f"{JOB} {own} --data {tmp_path / 'data'} --seeds 1")[1][0]["key"]

    monkeypatch.setenv("WEIGHTS", str(tmp_path / "weights"))
    samples, weights = [blobs(seed, 300) for seed in range(2)], own_code.model(12, 3).state_dict()
    before = key()
    for name, tensor in {"an input": samples[1][0], "a label": samples[1][1], "a weight": weights["0.bias"]}.items():
        tensor[1] += name == changed
    assert (key() == before) == (changed == "nothing")
