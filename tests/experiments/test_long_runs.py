"""A stopped job loses a few minutes at most, and never takes another version's results for its own."""

import json
import platform
import shutil
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from avalanche_ext.experiments import cli, epoch_checkpoints, runner, settings
from avalanche_ext.experiments.epoch_checkpoints import EpochCheckpoints
from avalanche_ext.experiments.own_code import code_checksum
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.results import read_results
from avalanche_ext.experiments.settings import Job
from tests.helpers.wandb_runs import read_runs


@pytest.fixture
def watch(monkeypatch):
    """Saves at every chance. Notes each epoch begun and each run's last weights, and stops at `watch.stop_at`."""
    seen = SimpleNamespace(epochs=[], weights=[], stop_at=[])
    monkeypatch.setattr("avalanche_ext.experiments.compare.plan_separate_networks", lambda *_: [])
    monkeypatch.setattr(runner, "SAVE_AFTER_SECONDS", 0)
    monkeypatch.setattr(epoch_checkpoints, "SAVE_WITHIN_SECONDS", 0)
    before_epoch, measures = EpochCheckpoints.before_training_epoch, runner.measures

    def stopping(self, strategy, **kwargs):
        before_epoch(self, strategy, **kwargs)
        place = strategy.clock.train_exp_counter, strategy.clock.train_exp_epochs
        if place in seen.stop_at:
            seen.stop_at.remove(place)
            raise KeyboardInterrupt
        seen.epochs.append(place)

    def noting(strategy, scored):
        seen.weights.append({name: value.clone() for name, value in strategy.model.state_dict().items()})
        return measures(strategy, scored)

    monkeypatch.setattr(EpochCheckpoints, "before_training_epoch", stopping)
    monkeypatch.setattr(runner, "measures", noting)
    return seen


SMALL = "--epochs 3 --set batch_size=200"


@pytest.mark.parametrize(
    "job",
    [
        *("stil", "stil+", "osn+", "gpm", "wsn", "one", "ewc", "lwf", "gem", "replay", "si", "mas", "packnet", "pnn"),
        *("agem", "der", "cuber@min_projection=0.1", "sgp", "supsup"),
        "osn@rho=0.05,mixup_weight=0.1 --model convnet",
        "osn --precision bfloat16",
        "stil@width=4,optimizer=sgd,lr=0.01,momentum=0.9,schedule=plateau",
        "stil+@backward_transfer=true,router_size=100 --scenario class",
        "avalanche.training.Naive",
    ],
)
def test_a_run_that_is_stopped_within_a_task_resumes_exactly(job, compare, watch):
    watch.stop_at = [(0, 1), (1, 2)]
    assert [compare(f"--strategies {job} {SMALL}")[0] for _ in range(2)] == [130, 130]
    _, (resumed,) = compare(f"--strategies {job} {SMALL}")
    assert watch.epochs == [(task, epoch) for task in range(2) for epoch in range(3)]
    _, (whole,) = compare(f"--strategies {job} {SMALL}", out="whole")
    torch.testing.assert_close(*watch.weights, rtol=0, atol=0)
    for key in ("accuracy_matrix", "initial_accuracy", "training_bytes"):
        assert resumed[key] == whole[key]


def test_joint_training_resumes_and_keeps_its_wandb_run(compare, watch, tmp_path):
    watch.stop_at = [(0, 2)]
    assert [compare(f"--strategies joint {SMALL} --wandb project")[0] for _ in range(2)] == [130, 0]
    assert watch.epochs == [(0, 0), (0, 1), (0, 2)]
    compare(f"--strategies joint {SMALL}", out="whole")
    torch.testing.assert_close(*watch.weights, rtol=0, atol=0)
    assert [len(run["ids"]) for run in read_runs(tmp_path / "out").values()] == [1, 1]  # The second compares runs.


def test_saves_are_at_most_five_minutes_apart_and_their_time_is_not_counted(compare, monkeypatch):
    clock, saved = SimpleNamespace(now=0), []

    def save(self, strategy):
        saved.append(strategy.clock.train_exp_epochs)
        clock.now += 1000

    def epoch_of_80_seconds(self, strategy, **kwargs):
        clock.now += 80

    monkeypatch.setattr(epoch_checkpoints, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(EpochCheckpoints, "_save", save)
    monkeypatch.setattr(EpochCheckpoints, "after_training_epoch", epoch_of_80_seconds)
    _, (run,) = compare("--strategies naive --tasks 1 --epochs 8 --set batch_size=500")
    assert (saved, run["train_seconds"]) == ([3, 6], 640)


def test_a_damaged_checkpoint_costs_only_its_task(compare, watch, tmp_path):
    watch.stop_at = [(1, 2)]
    compare(f"--strategies wsn {SMALL}")
    (checkpoint,) = tmp_path.rglob("*.epoch")
    checkpoint.write_bytes(checkpoint.read_bytes()[:999])
    watch.epochs.clear()
    with pytest.warns(UserWarning, match="starts its task again"):
        compare(f"--strategies wsn {SMALL}")
    assert watch.epochs == [(1, 0), (1, 1), (1, 2)]
    compare(f"--strategies wsn {SMALL}", out="whole")
    torch.testing.assert_close(*watch.weights, rtol=0, atol=0)


def test_the_matrix_so_far_is_written_and_no_table_counts_it(compare, watch, tmp_path, capsys):
    watch.stop_at = [(2, 0)]
    compare("--strategies one --tasks 3")
    (path,) = (tmp_path / "out").glob("unfinished-*.json")
    (so_far,) = json.loads(path.read_text())["runs"]
    assert (so_far["status"], so_far["acc"], read_results(path)) == ("unfinished", None, [])
    assert cli.main(["report", str(path), "--out", str(tmp_path / "report")]) == 2
    assert "no run that has ended" in capsys.readouterr().err
    _, (run,) = compare("--strategies one --tasks 3")
    assert so_far["accuracy_matrix"] == run["accuracy_matrix"][:2]
    assert not path.exists()


def test_another_default_or_version_gives_another_key(monkeypatch):
    (run,) = plan_runs(Job(strategies=["osn"]))
    keys = {run.key}
    monkeypatch.setitem(run.method.defaults, "basis_samples", 7)
    keys.add(run.key)
    monkeypatch.setattr(settings, "VERSION", "99")
    assert len(keys | {run.key}) == 3 and run.arguments["basis_samples"] == 7


OWN_CODE = {
    "lab/__init__.py": "",
    "lab/method.py": "import avalanche_ext\nfrom .sizes import WIDTH\nclass Mine(avalanche_ext.ONE): pass\n",
    "lab/sizes.py": "WIDTH = 8\ndef later():\n    import lab_tools.losses\n",
    "lab_tools/losses.py": "",
    "lab_model.py": "from torch import nn\ndef make(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n",
    "lab_plots.py": "",
}


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    for name, text in OWN_CODE.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name, line: (tmp_path / name).write_text(OWN_CODE[name] + line)
    for name in ("lab", "lab.method", "lab.sizes", "lab_model", "lab_data"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", OWN_CODE)
def test_the_checksum_of_own_code_follows_its_imports_and_no_comment(name, own_code):
    before = code_checksum("lab.method:Mine")
    own_code(name, "# a comment")
    assert code_checksum("lab.method:Mine") == before
    own_code(name, "RATE = 2")
    assert (code_checksum("lab.method:Mine") == before) == (name in ("lab_model.py", "lab_plots.py"))


def test_an_edit_of_own_code_repeats_the_runs_that_use_it(compare, watch, own_code):
    job = "--tasks 1 --strategies lab.method.Mine wsn one@model=lab_model.make"
    for edited, runs in (("lab_plots.py", 3), ("lab_plots.py", 0), ("lab/sizes.py", 1), ("lab_model.py", 1)):
        own_code(edited, "RATE = 2")
        watch.weights.clear()
        assert (compare(job)[0], len(watch.weights)) == (0, runs)


def test_an_edit_of_an_own_benchmark_repeats_its_runs_although_the_samples_stay(compare, watch, own_code, tmp_path):
    source = "from avalanche_ext.streams import permuted_digits\ndef make(): return permuted_digits(tasks=2)\n"
    for padding, runs in ((0, 1), (0, 0), (4, 1)):
        (tmp_path / "lab_data.py").write_text(f"{source}CROP_PADDING = {padding}\n")
        watch.weights.clear()
        assert (compare("--benchmark lab_data.make --strategies one")[0], len(watch.weights)) == (0, runs)


@pytest.mark.parametrize(("change", "trained"), [("", 1), ("--tune 3", 2), ("--set batch_size=100", 3)])
def test_tuning_reuses_the_trials_that_match(change, trained, compare, watch, tmp_path):
    compare("--strategies one --tasks 1 --tune 2")
    shutil.rmtree(tmp_path / "out" / "runs")
    (tmp_path / "out" / "results.json").unlink()
    watch.weights.clear()
    assert compare(f"--strategies one --tasks 1 --tune 2 {change}")[0] == 0
    assert len(watch.weights) == trained


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators have no such setting.")
def test_a_run_keeps_the_memory_of_a_freed_tensor_for_the_next_step(compare):
    compare("--strategies naive")
    tensor = torch.ones(2**25)
    size, with_it = tensor.nbytes, psutil.Process().memory_info().rss
    del tensor
    assert with_it - psutil.Process().memory_info().rss < size / 2


def test_again_runs_finished_runs_again_and_keeps_the_earlier_ones(compare, watch, tmp_path):
    compare("--strategies one")
    earlier = (tmp_path / "out/results.json").read_text()
    watch.stop_at = [(1, 0)]
    assert compare("--strategies one --again") == (130, None)
    assert compare("--strategies one")[0] == 0 and watch.epochs == [(0, 0), (1, 0)] * 2
    assert (tmp_path / "out/results.1.json").read_text() == earlier and list((tmp_path / "out/runs.1").glob("*.json"))
