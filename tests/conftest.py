import gc
import json
import os
import shlex

# Before torch is imported, so that every thread computes on one core, and so rounds alike.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

from avalanche_ext.experiments import cli

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
torch.set_num_threads(1)


QUICK = ("reference", "core", "compat", "methods/stil", "methods/osn", "engine/test_engine.py", "hosts/test_hooks.py")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(QUICK):
            item.add_marker("quick")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection, as at the start of every run, walks all imported modules for half a second.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def wandb_writes_outside_the_checkout(tmp_path_factory):
    os.environ["WANDB_DIR"] = str(tmp_path_factory.mktemp("wandb"))


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs a two-task, one-epoch job without figures, and returns its exit status and runs."""
    monkeypatch.setattr("avalanche_ext.experiments.figures.FIGURES", {})

    def run(arguments, out="out"):
        short = ["--tasks", "2", "--epochs", "1", "--jobs", "1"]
        status = cli.main(["compare", *short, *shlex.split(arguments), "--out", str(tmp_path / out)])
        path = tmp_path / out / "results.json"
        return status, json.loads(path.read_text())["runs"] if path.exists() else None

    return run
