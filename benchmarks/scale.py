"""Time and memory at ten times the tasks, the samples and the width, and the cost of switching task."""

import argparse
import copy
import statistics
from functools import partial
from typing import Any

import torch
from recording import record, show
from speed import make, now, prepare, seconds, spread, timer_of

from avalanche_ext import models
from avalanche_ext.streams.tasks import Images, Task, make_benchmark

EXACT = ("STILPlus", "OSNPlus", "WSN")
NAMES = ("STIL", "STILPlus", "WSN", "OSN", "OSNPlus")


def related_tasks(tasks: int, samples: int) -> Any:
    """All from one distribution, so that every task builds on the last: the worst case for switching."""
    centres, mixing = torch.randn(10, 30), torch.randn(30, 784) / 5
    y = torch.arange(samples) % 10
    parts = [Images((centres[y] + 2 * torch.randn(samples, 30)) @ mixing, y) for _ in range(tasks)]
    return make_benchmark([Task(part, part) for part in parts]).train_stream


def strategy_for(name: str, width: float = 1, **options: Any) -> Any:
    network = models.mlp((784,), 10, width)
    return make(name, models.MultiHead(network[:-1], network[-1].in_features, 10), "Adam", 32, "cpu", **options)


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


def start_of_late_task(name: str, rounds: int = 5) -> dict[str, Any]:
    """From the call of `train` to the first step, at the fifth task and at the fiftieth."""
    stream, early = related_tasks(50, 640), strategy_for(name)
    early.train(stream[:4])
    late = copy.deepcopy(early)
    late.train(stream[4:49])

    def start(ready: Any, experience: Any) -> float:
        strategy = copy.deepcopy(ready)
        called = now()
        strategy.train(experience)
        return timer_of(strategy).started - called

    times = [(start(early, stream[4]), start(late, stream[49])) for _ in range(rounds)]
    fifth, fiftieth = (round(statistics.median(column), 3) for column in zip(*times, strict=True))
    ratio = spread([b / a for a, b in times])
    return show({"Strategy": name, "Start of task 5, s": fifth, "Start of task 50, s": fiftieth, "Ratio": ratio})


def by_size(name: str) -> dict[str, Any]:
    row: dict[str, Any] = {"Strategy": name}
    for title, samples, width in (("Base", 2000, 1), ("10× samples", 20_000, 1), ("10× width", 2000, 10)):
        strategy, (first, second) = strategy_for(name, width), related_tasks(2, samples)
        strategy.train(first)
        row[f"{title}, s"] = round(seconds(partial(strategy.train, second)), 2)
        row[f"{title}, MB"] = round(strategy.training_bytes() / 1e6, 1)
    return show(row)


if __name__ == "__main__":
    measurements = {
        "tasks": lambda: [row for name in EXACT for row in over_300_tasks(name)],
        "start": lambda: [start_of_late_task(name) for name in ("STIL", "STILPlus", "OSN")],
        "size": lambda: [by_size(name) for name in NAMES],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(measurements), default=list(measurements))
    arguments = parser.parse_args()
    prepare()
    for part in arguments.parts:
        record(f"scale-{part}", measurements[part](), seeds=[0], threads=1)
