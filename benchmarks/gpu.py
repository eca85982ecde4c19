"""Run the CUDA tests, then time training on made-up data and record it. Needs: pip install -e ".[test]"."""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from recording import record
from speed import KINDS, as_tensors, prepare, time_training

from avalanche_ext import models
from avalanche_ext.streams.tasks import Images, Task, make_benchmark


def made_up(shape: tuple[int, ...], samples: int) -> Any:
    """Three tasks whose inputs span a few directions each, so that there is something to project."""
    y, tasks = torch.arange(samples) % 10, []
    for _ in range(3):
        x = (torch.randn(10, 100)[y] + torch.randn(samples, 100)) @ torch.randn(100, torch.Size(shape).numel()) / 14
        part = Images(x.reshape(-1, *shape), y)
        tasks.append(Task(part, part))
    return as_tensors(make_benchmark(tasks), samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Check the driver, and that this torch was built for CUDA.")
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu/test_cuda.py"]
    tests = subprocess.run(command, cwd=Path(__file__).parents[1])
    prepare()
    rows = []
    for title, build, shape in (("MLP", models.mlp, (1, 28, 28)), ("AlexNet", models.alexnet, (3, 32, 32))):
        stream = made_up(shape, given.samples)
        rows += time_training(title, build(shape, 10), stream, 64, 1, list(KINDS), given.rounds, given.device)
    record("speed-gpu", rows, seeds=[0], device=given.device, tests_passed=tests.returncode == 0)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
