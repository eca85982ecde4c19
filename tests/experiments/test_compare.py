"""The main job, through its command line."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from avalanche_ext.experiments import catalog, executors, figures, provenance, runner
from avalanche_ext.experiments.descriptions import describe
from avalanche_ext.experiments.planning import plan_runs, protocol_file
from avalanche_ext.experiments.run_data import build_stream
from avalanche_ext.experiments.settings import Job, Training
from tests.helpers import ROOT, matrices
from tests.helpers.wandb_runs import read_runs

WITH_LABELS = [name for name in catalog.STRATEGIES if name != "router"]


def test_the_example_runs_every_strategy(tmp_path):
    command = [sys.executable, ROOT / "examples/compare_baselines.py", "--tasks", "2", "--epochs", "2", "--strategies"]
    done = subprocess.run([*command, *WITH_LABELS], cwd=tmp_path, capture_output=True, text=True, check=True)
    out = tmp_path / "results" / "permuted-digits"
    content = json.loads((out / "results.json").read_text())
    assert content["format"] == 1
    assert [run["strategy"] for run in content["runs"]] == WITH_LABELS
    for run in content["runs"]:
        (first, _), last = run["accuracy_matrix"]
        assert run["acc"] == pytest.approx(sum(last) / 2)
        assert run["acc"] > 0.6
        assert run["bwt"] == (None if run["strategy"] == "joint" else pytest.approx(last[0] - first))
        assert 0 < run["inference_bytes"] <= run["training_bytes"]
        assert f"{100 * run['acc']:.2f}" in done.stdout
    assert {path.stem for path in out.glob("*.png")} == set(figures.FIGURES) - {"sensitivity"}


@pytest.mark.parametrize("arguments", ["--help", "--strategies stl", "--data absent", "--epochs 0"])
def test_help_and_argument_errors_import_nothing_heavy(arguments):
    program = "import sys; sys.modules.update(torch=None, numpy=None, avalanche=None);"
    program += "from avalanche_ext.experiments.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", program, "compare", *arguments.split()], capture_output=True, text=True
    )
    assert (done.returncode, len(done.stderr.splitlines())) == ((0, 0) if arguments == "--help" else (2, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--strategies stl", "Did you mean 'stil'?"),
        ("--strategies STILPlus", "Did you mean 'stil+'?"),
        ("--benchmark mnist", "Did you mean 'pmnist'?"),
        ("--seed 1", "Did you mean '--seeds'?"),
        ("--seeds one", "seeds cannot be 'one'"),
        ("--set densty=0.3", "Did you mean 'density'?"),
        ("--set backward_transfer=flase", "must be a number, true, false"),
        ("--set lr=-1", "lr cannot be -1"),
        ("--set density=30", "density must be in (0, 1]"),
        ("--strategies ewc@rho=1", "Unknown setting for ewc"),
        ("--strategies no.such.Thing", "Cannot import the strategy"),
        ("--protocol paper", "no settings for permuted-digits"),
        ("--benchmark folder", "needs --data"),
        ("--benchmark texts --benchmark-args tokenizer=some/model", "needs --data"),
        ("--benchmark pmnist --data tests", "holds no whole copy of mnist"),
        ("--data tests", "reads no files"),
        ("--benchmark-args size=3", "unexpected keyword argument 'size'"),
        ("--model alexnet", "cannot take inputs of shape (1, 8, 8)"),
        ("--device cuda:99", "no device cuda:99"),
        ("--wandb a/b/c", "team/project"),
        ("--strategies pnn --model convnet", "dense layers only"),
        ("--strategies packnet --scenario class", "needs task labels"),
        ("--sweep lr=", "KEY=VALUE"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(compare, capsys, tmp_path, arguments, message):
    assert compare(arguments) == (2, None)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_diverging_strategy_fails_alone(compare, capsys):
    status, (failed, finished) = compare("--strategies ewc@optimizer=sgd,ewc_lambda=1e30 one")
    assert (status, failed["status"], failed["acc"], finished["status"]) == (1, "failed", None, "finished")
    assert "failed: Training diverged on task 1" in capsys.readouterr().out


def test_wandb_gets_one_finished_run_per_strategy_and_seed(compare, tmp_path):
    _, runs = compare("--strategies stil one --seeds 0 1 --wandb team/project")
    logged = read_runs(tmp_path / "out")
    assert len(logged) == 4 + 1  # The last compares them.
    for run in runs:
        found = logged[f"{run['strategy']} seed {run['seed']}"]
        first, last = (row for row in found["history"] if "tasks" in row)
        losses = [(row["iteration"], row["loss"]) for row in found["history"] if "loss" in row]
        assert len(losses) == 2 and 0 < losses[0][0] < losses[1][0] and 0 < losses[0][1] < 2.4
        assert [last[f"accuracy/task {task}"] for task in range(2)] == run["accuracy_matrix"][-1]
        assert [found["axes"][name] for name in ("ACC", "accuracy/task 1", "loss")] == ["tasks", "tasks", "iteration"]
        assert (found["place"], found["group"]) == ("team/project", run["strategy"])
        assert all(found["summary"][key] == run[key] for key in ("train_seconds", "inference_bytes", "training_bytes"))
        assert [name[:8] for name in found["pictures"]] == ["Confusio", "heat_map", "heat_map"]
        assert (found["exit"], found["config"]["lr"], first["tasks"], last["tasks"]) == (0, run["settings"]["lr"], 1, 2)
        assert found["config"]["arguments"] == run["arguments"] and "router_size" in run["arguments"]
        assert (first["ACC"], "BWT" in first) == (run["accuracy_matrix"][0][0], False)
        assert [last[key] for key in ("ACC", "BWT", "FWT")] == [run[key] for key in ("acc", "bwt", "fwt")]
        assert last["FWT_definition"] == run["fwt_definition"] == "vs ONE"
        assert run["strategy"] == "one" or last["FWT_vs_ONE"] == run["fwt_vs_one"]
        assert run["accuracy_matrix"] in found["tables"]


def test_a_resumed_run_continues_its_wandb_run(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SAVE_AFTER_SECONDS", 0)
    monkeypatch.setenv("TASK_LOG", str(log := tmp_path / "log"))
    log.touch()
    for status in (130, 0):
        assert compare("--strategies tests.helpers.own_code.interrupted --tasks 3 --wandb project")[0] == status
        time.sleep(1)  # wandb 0.20 gives two offline starts in the same second the same file.
    (run,) = (run for name, run in read_runs(tmp_path / "out").items() if "seed" in name)
    assert len(run["ids"]) == 1 and [row["tasks"] for row in run["history"] if "tasks" in row] == [1, 2, 3]


def test_without_a_wandb_login_the_job_stops_at_once(tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
    command = [sys.executable, ROOT / "examples/compare_baselines.py", "--wandb", "project", "--tune", "2"]
    env = kept | {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 2 and "WANDB_MODE=offline" in done.stderr and not list(tmp_path.rglob("runs"))


@pytest.mark.parametrize(
    ("settings", "runs", "expected"),
    [({}, 9, 4), ({}, 2, 2), ({"threads": 2}, 9, 2), ({"device": "cuda"}, 9, 1), ({"jobs": 7}, 9, 7)],
)
def test_a_job_uses_the_cores_that_memory_allows(settings, runs, expected, monkeypatch):
    monkeypatch.setattr(executors, "cpu_count", lambda: 4)
    for available, count in ((2**50, expected), (1, settings.get("jobs", 1))):
        monkeypatch.setattr(executors.psutil, "virtual_memory", partial(SimpleNamespace, available=available))
        assert executors.workers(Job(**settings), runs) == count


def test_each_baseline_learns_a_second_task_and_forgets_less_than_naive(compare):
    _, (naive, *others) = compare("--epochs 8 --set lr=0.01 --strategies naive agem replay der si mas packnet pnn")
    for run in others:
        assert run["accuracy_matrix"][1][1] > 0.8 and run["bwt"] > naive["bwt"] + 0.01, run["strategy"]


def test_without_labels_a_run_reports_its_routing(compare):
    for scenario in ("class", "domain"):
        job = f"--scenario {scenario} --epochs 5 --strategies stil+@router_size=300 naive"
        status, (ours, naive) = compare(job, out=scenario)
        assert status == 0 and ours["task_found"] > 0.98 and ours["acc"] > 0.85 and "task_found" not in naive
        assert naive["accuracy_matrix"][-1][0] < ours["accuracy_matrix"][-1][0]


@pytest.mark.parametrize(("scenario", "second"), [("class", range(10, 20)), ("domain", range(10))])
def test_only_the_class_scenario_gives_each_task_new_ids(scenario, second):
    (run,) = plan_runs(Job(scenario=scenario, tasks=2, strategies=["naive"]))
    samples = [list(experience.dataset) for experience in build_stream(run).train]
    assert [{int(y) for _, y, _ in own} for own in samples] == [set(range(10)), set(second)]
    assert {int(label) for own in samples for _, _, label in own} == {0}


def test_the_written_config_repeats_the_job(compare, tmp_path):
    _, first = compare("--strategies wsn --sweep density=0.2,0.6 --set lr=1e-2")
    _, again = compare(f"--config {tmp_path}/out/config.yaml", out="again")
    assert [run["strategy"] for run in again] == ["wsn@density=0.2", "wsn@density=0.6"]
    assert matrices(again) == matrices(first) != matrices(first)[::-1]


def test_finished_runs_are_reused_and_changed_settings_keep_the_old_results(compare, tmp_path, capsys):
    _, first = compare("--strategies one")
    _, more = compare("--strategies one naive")
    assert more[0] == first[0]
    assert not list((tmp_path / "out").glob("results.*.json"))
    _, changed = compare("--strategies one --set lr=0.0001")
    assert matrices(changed) != matrices(first)
    assert json.loads((tmp_path / "out/results.1.json").read_text())["runs"] == more
    assert "kept as" in capsys.readouterr().err


@pytest.mark.parametrize(
    "strategy", ["tests.helpers.own_code.interrupted", "tests.helpers.own_code.interrupted_baseline"]
)
def test_a_stopped_run_resumes_at_its_task(compare, tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(runner, "SAVE_AFTER_SECONDS", 0)
    monkeypatch.setenv("TASK_LOG", str(log := tmp_path / "log"))
    log.touch()
    assert compare(f"--strategies {strategy} --tasks 3") == (130, None)
    _, resumed = compare(f"--strategies {strategy} --tasks 3")
    assert log.read_text() == "0112"
    assert matrices(resumed) == matrices(compare(f"--strategies {strategy} --tasks 3", out="whole")[1])


@pytest.mark.parametrize(("second", "named"), [("slow", "fast; slow"), ("fast", "fast")])
def test_a_resumed_run_names_each_machine_and_commit_that_it_ran_on(compare, tmp_path, monkeypatch, second, named):
    monkeypatch.setattr(runner, "SAVE_AFTER_SECONDS", 0)
    monkeypatch.setenv("TASK_LOG", str(log := tmp_path / "log"))
    log.touch()
    for machine in ("fast", second):
        monkeypatch.setattr(runner, "hardware", lambda device, machine=machine: machine)
        monkeypatch.setattr(runner, "commit", lambda machine=machine: machine)
        _, runs = compare("--strategies tests.helpers.own_code.interrupted --tasks 3")
    assert runs[0]["hardware"] == runs[0]["commit"] == named


def test_the_commit_is_that_of_our_own_clone_and_shows_edits(tmp_path):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    (tmp_path / "installed").mkdir()
    (tmp_path / "file").write_text("1")
    for arguments in (["init"], ["add", "file"], ["commit", "-m", "first"], ["tag", "-a", "v1", "-m", "v1"]):
        git(*arguments)
    commit = provenance.commit.__wrapped__
    assert commit(tmp_path) == git("rev-parse", "--short", "HEAD")
    assert commit(tmp_path / "installed") is None
    (tmp_path / "file").write_text("2")
    assert commit(tmp_path).endswith("-dirty")


def test_two_sweeps_cannot_share_a_folder(compare, tmp_path, capsys):
    with FileLock(tmp_path / "out" / ".lock"):
        assert compare("--strategies one") == (2, None)
    assert "Another sweep" in capsys.readouterr().err


def test_parallel_runs_equal_serial_ones_and_survive_a_dead_worker(compare):
    _, serial = compare("--strategies osn+ gem")
    status, (dead, *parallel) = compare("--strategies tests.helpers.own_code.dying osn+ gem --jobs 2", out="parallel")
    assert (status, dead["status"]) == (1, "failed")
    assert matrices(parallel) == matrices(serial)


@pytest.mark.skipif(
    not shutil.which("sinfo") or subprocess.run(["sinfo"], capture_output=True).returncode, reason="no Slurm"
)
def test_slurm_runs_equal_serial_ones(compare):
    assert matrices(compare("--strategies osn+ gem --slurm time=10", out="slurm")[1]) == matrices(
        compare("--strategies osn+ gem")[1]
    )


def test_tuning_gives_each_strategy_the_same_trials_on_validation_data(compare, tmp_path):
    _, runs = compare("--strategies ewc wsn --tune 3")
    trials = json.loads((tmp_path / "out/tuning.json").read_text())["runs"]
    for run in runs:
        own = [trial for trial in trials if trial["strategy"] == run["strategy"]]
        assert [trial["settings"]["split"] for trial in own] == ["validation"] * 3
        assert {**max(own, key=lambda trial: trial["acc"])["settings"], "split": "test"} == run["settings"] | {
            "evaluate": "learnt"
        }


def test_numpy_samples_give_what_tensors_give(compare):
    _, tensors = compare("--benchmark tests.helpers.own_code.benchmark --strategies stil+ naive")
    _, arrays = compare("--benchmark tests.helpers.own_code.numpy_benchmark --strategies stil+ naive", out="arrays")
    assert matrices(arrays) == matrices(tensors)


def test_benchmark_model_and_strategy_by_import_path(compare):
    own = "--benchmark tests.helpers.own_code.benchmark --model tests.helpers.own_code:model --epochs 20 --set lr=0.01"
    status, (ours, stock) = compare(f"{own} --strategies stil+ avalanche.training.Replay@mem_size=50")
    assert (status, stock["training_bytes"]) == (0, None)
    assert min(ours["acc"], stock["acc"]) > 0.9


def test_one_head_drops_the_task_labels_and_the_table_shows_the_router(compare, capsys):
    status, (stil, gpm, plus) = compare("--strategies stil@router_size=50 gpm stil+@infer_task=false --set heads=one")
    assert (status, "task_found" in stil, gpm["status"], "task_found" in gpm) == (1, True, "finished", False)
    assert capsys.readouterr().out.count("our router") == 1
    assert "needs task labels" in plus["error"]


@pytest.mark.parametrize("protocol", ["quick", "stil-paper", "osn-paper"])
def test_protocols_hold_only_known_names(protocol):
    options = {option for name in catalog.STRATEGIES for option in describe(name).options}
    for benchmark, section in protocol_file(protocol).items():
        assert set(section) <= {*Training.model_fields, *options, "strategies", "benchmark_args", "class", "domain"}
        for strategy, values in section.get("strategies", {}).items():
            assert set(values) <= {*Training.model_fields, *describe(strategy).options}
        assert benchmark == "all" or plan_runs(Job(benchmark=benchmark, protocol=protocol))


def test_quoted_numbers_and_flags_mean_themselves():
    (run,) = plan_runs(Job(strategies=["stil+"], set={"task_bytes": "9000", "blend": "false", "lr": "1e-2"}))
    assert (run.options["task_bytes"], run.options["blend"], run.lr) == (9000, False, 0.01)


def test_paper_picks_each_methods_own_protocol():
    stil, plus, osn = plan_runs(Job(benchmark="pmnist", protocol="paper", strategies=["stil", "stil+", "osn"]))
    assert (stil.protocol, stil.epochs, stil.heads, stil.options["energy"]) == (
        "stil-paper",
        5,
        "per-task",
        [0.95, 0.99, 0.99],
    )
    assert (plus.heads, osn.protocol, osn.epochs, osn.optimizer) == ("per-task", "osn-paper", 15, "adam")


def test_each_paper_has_its_own_one_and_a_shortened_run_is_marked():
    runs = plan_runs(Job(benchmark="pmnist", protocol="paper", strategies=["stil", "osn", "one"], epochs=5))
    assert [run.protocol for run in runs] == ["stil-paper", "osn-paper-modified", "osn-paper-modified", "stil-paper"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_every_strategy_runs_on_cuda(compare):
    assert compare(f"--device cuda --strategies {' '.join(WITH_LABELS)}")[0] == 0


def test_a_damaged_checkpoint_restarts_its_run(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SAVE_AFTER_SECONDS", 0)
    monkeypatch.setenv("TASK_LOG", str(log := tmp_path / "log"))
    log.touch()
    compare(job := "--strategies tests.helpers.own_code.interrupted --tasks 3")
    (state,) = tmp_path.rglob("1.state")
    state.write_bytes(state.read_bytes()[:999])
    with pytest.warns(UserWarning, match="starts again, since its checkpoint is damaged"):
        _, restarted = compare(job)
    assert matrices(restarted) == matrices(compare(job, out="whole")[1])


def test_a_baseline_that_cannot_be_checkpointed_runs_without(compare, monkeypatch):
    monkeypatch.setattr(runner, "SAVE_AFTER_SECONDS", 0)
    with pytest.warns(UserWarning, match="runs without checkpoints"):
        assert compare("--strategies avalanche.training.AGEM@patterns_per_exp=20")[0] == 0


def test_a_full_disk_gets_one_line(compare, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert compare("--strategies one") == (2, None)
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left on device" in line
