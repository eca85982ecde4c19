"""What `infer_task=True` costs STILPlus on a half-width AlexNet, in prediction.

Rounds are interleaved, and a ratio is taken within its round. Run it on an idle machine.
"""

import argparse
import copy
import itertools
import statistics
from functools import partial
from typing import Any

import torch
from recording import record, show
from speed import make, prepare, seconds, spread
from torch import Tensor

from avalanche_ext import models, streams
from avalanche_ext.streams.tasks import Images, Task, make_benchmark

WIDTH = 0.5  # as in the quick protocol
SMALL_TASK = 500
# Ten ways to show an image, which make a hundred tasks of CIFAR-100's ten.
VIEWS = (
    [(turns, 1, False) for turns in range(4)]
    + [(turns, -1, False) for turns in range(4)]
    + [(1, 1, True), (3, 1, True)]
)


def routed_strategy() -> Any:
    network = models.alexnet((3, 32, 32), 10, WIDTH)
    return make("STILPlus", network, "Adam", 64, "cpu", train_epochs=1, infer_task=True)


def viewed(part: Any, turns: int, sign: int, is_mirrored: bool) -> Images:
    x, y = part.fetch(torch.randperm(len(part))[:SMALL_TASK])
    return Images(sign * (x.flip(3) if is_mirrored else x).rot90(turns, (2, 3)).contiguous(), y)


def time_prediction(cifar: Any, rounds: int) -> list[dict[str, Any]]:
    """The hundred tasks are learnt first, so that both sizes are timed in the same rounds."""
    tasks = [Task(viewed(p.train, *view), viewed(p.test, *view)) for view, p in itertools.product(VIEWS, cifar.parts)]
    stream, few = make_benchmark(tasks).train_stream, routed_strategy()
    few.train(stream[:10])
    many = copy.deepcopy(few)
    many.train(stream[10:])
    strategies = {10: few, 100: many}
    inputs = {
        count: torch.cat([task.test.fetch(torch.arange(100))[0] for task in tasks[:count]]) for count in strategies
    }

    def predict(count: int, batches: list[Tensor], task: int | None) -> None:
        for batch in batches:
            strategies[count].predict(batch, task)

    rows = []
    for count, x in inputs.items():
        inputs[count] = x[torch.randperm(len(x))[:1000]]
        predict(count, [x[::4]], None)  # Rebuilds every task's weights once.
    for size in (1, 64, 1000):
        batches = {count: x.split(size)[:200] for count, x in inputs.items()}
        works = [partial(predict, 10, batches[10], 0), *(partial(predict, n, batches[n], None) for n in strategies)]
        times = [[seconds(work) for work in works] for _ in range(3 * rounds)]
        row = {"Batch": size, "One task, ms": round(1e3 * statistics.median(t[0] for t in times) / len(batches[10]), 1)}
        row |= {f"Among {count} / one task": spread([t[at] / t[0] for t in times]) for at, count in ((1, 10), (2, 100))}
        rows.append(show(row))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with CIFAR-100; without it, it is downloaded")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    prepare()
    cifar, settings = streams.cifar100(arguments.data), {"seeds": [0], "threads": 1, "rounds": arguments.rounds}
    record("routing-prediction", time_prediction(cifar, arguments.rounds), **settings)
