"""Do STIL, GPM and OSN keep old tasks when the inputs are not normalised?

The stream is permuted MNIST with 10,000 samples a task, and the network an MLP with batch norm and a head per task.
"""

import argparse
import warnings
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from recording import record, show
from torch import nn

from avalanche_ext import GPM, OSN, STIL, models
from avalanche_ext.core.seeding import generator
from avalanche_ext.streams.sources import load
from avalanche_ext.streams.tasks import Task, make_benchmark, permuted

METHODS = {"STIL": STIL, "GPM": GPM, "OSN": OSN}
OPTIMIZERS = {"SGD": partial(torch.optim.SGD, lr=0.05), "Adam": partial(torch.optim.Adam, lr=1e-3)}
# What each normalised pixel is multiplied by, and what is then added to it.
INPUTS = {"normalised": (1, 0), "+ 2": (1, 2), "+ 6": (1, 6), "× 0.1": (0.1, 0), "× 100": (100, 0)}
SAMPLES, EPOCHS, SEEDS = 10_000, 2, [1, 2]


class Scores(NamedTuple):
    acc: float
    bwt: float


def stream(mnist: Task, inputs: str, tasks: int, seed: int) -> list[Task]:
    scale, shift = INPUTS[inputs]
    parts = mnist.train.select(torch.arange(SAMPLES)), mnist.test
    whole = Task(*(replace(part, mean=part.mean - shift * part.std, std=part.std / scale) for part in parts))
    return [permuted(whole, generator(seed, task)) for task in range(tasks)]


def score(method: str, optimizer: str, tasks: list[Task], seed: int) -> Scores:
    torch.manual_seed(seed)
    layers = [[nn.Linear(width, 100), nn.BatchNorm1d(100), nn.ReLU()] for width in (784, 100)]
    model = models.MultiHead(nn.Sequential(nn.Flatten(), *layers[0], *layers[1]), 100, 10)
    options = {"train_mb_size": 64, "train_epochs": EPOCHS, "evaluator": None}
    strategy = METHODS[method](model=model, optimizer=OPTIMIZERS[optimizer](model.parameters()), **options)

    def accuracy(task: int) -> float:
        x, y = tasks[task].test.fetch(torch.arange(len(tasks[task].test)))
        return 100 * float((strategy.predict(x, task).argmax(1) == y).float().mean())

    learnt = []
    for task, experience in enumerate(make_benchmark(tasks).train_stream):
        strategy.train(experience)
        learnt.append(accuracy(task))
    final = list(map(accuracy, range(len(tasks))))
    changes = [after - before for before, after in zip(learnt[:-1], final, strict=False)]
    return Scores(fmean(final), fmean(changes))


def cell(scores: list[Scores]) -> str:
    return f"{fmean(each.acc for each in scores):.1f}; {fmean(each.bwt for each in scores):+.1f}"


def by_inputs(mnist: Task, seeds: list[int]) -> list[dict[str, Any]]:
    def row(method: str, optimizer: str) -> dict[str, str]:
        runs = {
            inputs: [score(method, optimizer, stream(mnist, inputs, 5, seed), seed) for seed in seeds]
            for inputs in INPUTS
        }
        return {"Method": method, "Optimizer": optimizer} | {inputs: cell(scores) for inputs, scores in runs.items()}

    return [show(row(method, optimizer)) for method in METHODS for optimizer in OPTIMIZERS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with MNIST")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "No room is left")
    record("protection", by_inputs(load("mnist", arguments.data), SEEDS), seeds=SEEDS)


if __name__ == "__main__":
    main()
