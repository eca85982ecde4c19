"""Against stand-ins for Slurm's commands, which run the submitted script on this machine."""

import os
import sys

import pytest
import submitit

from avalanche_ext.experiments import slurm
from tests.helpers import matrices

SBATCH = """
cp "$1" "$FAKE/script"; echo 7 >> "$FAKE/submitted"; echo "Submitted batch job 7"
SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NODEID=0 SLURM_JOB_NUM_NODES=1 \\
SLURM_JOB_NODELIST=localhost bash "$FAKE/script" > "$FAKE/log" 2>&1 &
"""
SRUN = f'while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"'


@pytest.fixture
def fake(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "squeue": 'cat "$FAKE/submitted"', "sacct": "true"}.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("FAKE", str(folder))
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


def test_a_stopped_job_waits_for_the_runs_that_it_submitted(compare, fake, tmp_path, monkeypatch):  # noqa: F811
    def interrupt(job):
        job.wait()
        raise KeyboardInterrupt

    job = "--strategies one --slurm time=1-02:30 cpus-per-task=1 mail-type=END p=long reservation=ours"
    with monkeypatch.context() as patch:
        patch.setattr(submitit.SlurmJob, "result", interrupt)
        assert compare(job) == (130, None)
    for finished in (tmp_path / "out" / "runs").glob("*.json"):
        finished.unlink()  # as if it still ran
    assert matrices(compare(job)[1]) == matrices(compare("--strategies one", out="here")[1])
    assert (fake / "submitted").read_text() == "7\n"
    for line in ("time=1590", "cpus-per-task=1", "mail-type=END", "partition=long", "reservation=ours"):
        assert f"#SBATCH --{line}\n" in (fake / "script").read_text()


def test_a_login_node_needs_no_gpu(compare, fake, capsys):  # noqa: F811
    (fake / "sbatch").write_text('#!/bin/bash\ncp "$1" "$FAKE/script"; echo "no such partition" >&2; exit 1')
    assert compare("--strategies one --device cuda:7 --slurm gres=gpu:8") == (2, None)
    assert "Slurm took no job" in capsys.readouterr().err and "--gres=gpu:8" in (fake / "script").read_text()


@pytest.mark.parametrize(
    ("flags", "asked"),
    [
        ("--device cuda --slurm partition=gpu", ["--gres=gpu:1"]),
        ("--device cuda --slurm gpus-per-node=2", ["--gpus-per-node=2"]),
        ("--device auto --slurm partition=gpu", []),
    ],
)
def test_a_job_on_cuda_asks_for_one_gpu_unless_told_how_many(compare, fake, flags, asked):  # noqa: F811
    (fake / "sbatch").write_text('#!/bin/bash\ncp "$1" "$FAKE/script"; exit 1')
    compare(f"--strategies one {flags}")
    assert [word for word in (fake / "script").read_text().split() if word.startswith(("--gres", "--gpus"))] == asked


@pytest.mark.parametrize(
    ("time", "minutes"), [("90", 90), ("10:30", 11), ("2:00:00", 120), ("1-2", 1560), ("1-0:05", 1445), ("0-1:0:1", 61)]
)
def test_sbatchs_times(time, minutes):
    assert slurm._minutes(time) == minutes
