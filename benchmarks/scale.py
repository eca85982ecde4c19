"""Time and bytes over 300 tasks, and the cost of switching task."""

import copy
import statistics
from functools import partial
from typing import Any

import torch
from recording import record, show
from speed import make, prepare, seconds, timer_of

from avalanche_ext import models
from avalanche_ext.streams.tasks import Images, Task, make_benchmark

EXACT = ("STILPlus", "OSNPlus", "WSN")


def related_tasks(tasks: int, samples: int) -> Any:
    """All from one distribution, so that every task builds on the last: the worst case for switching."""
    centres, mixing = torch.randn(10, 30), torch.randn(30, 784) / 5
    y = torch.arange(samples) % 10
    parts = [Images((centres[y] + 2 * torch.randn(samples, 30)) @ mixing, y) for _ in range(tasks)]
    return make_benchmark([Task(part, part) for part in parts]).train_stream


def strategy_for(name: str) -> Any:
    network = models.mlp((784,), 10)
    return make(name, models.MultiHead(network[:-1], network[-1].in_features, 10), "Adam", 32, "cpu")


def over_300_tasks(name: str) -> list[dict[str, Any]]:
    strategy, x, rows, steps, ends = strategy_for(name), torch.randn(64, 784), [], [], []
    timer = timer_of(strategy)
    for task, experience in enumerate(related_tasks(300, 640)):
        whole = seconds(partial(strategy.train, experience))
        steps.append(timer.seconds / 20)
        ends.append(whole - timer.seconds)
        if task + 1 in (10, 100, 300):
            predict = partial(copy.deepcopy(strategy).predict, x, task)  # A copy starts with an empty cache.
            cold, repeated = seconds(predict), statistics.median(seconds(predict) for _ in range(200))
            row = {"Strategy": name, "Tasks": task + 1, "Step, ms": round(1e3 * statistics.median(steps[-5:]), 2)}
            row |= {
                "Start and end, s": round(statistics.median(ends[-5:]), 3),
                "predict(), ms": round(1e3 * repeated, 2),
            }
            row |= {"First predict(), ms": round(1e3 * cold, 1)}
            row |= {
                "Inference MB": round(strategy.inference_bytes() / 1e6, 1),
                "Training MB": round(strategy.training_bytes() / 1e6, 1),
            }
            rows.append(show(row))
    return rows


if __name__ == "__main__":
    prepare()
    record("scale-tasks", [row for name in EXACT for row in over_300_tasks(name)], seeds=[0], threads=1)
