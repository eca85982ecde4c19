"""Do STIL, GPM and OSN keep old tasks when the inputs are not normalised, and which `energy` should be the default?

The stream is permuted MNIST with 10,000 samples a task, and the network an MLP with a head per task. The part `inputs`
scores on the test images, and `energy` on training images that no task learns from.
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
ENERGIES = {"STIL": (0.95, 0.97, 0.99), "GPM": (0.9, 0.95, 0.97), "OSN": (0.97, 0.99)}
# The inputs, the tasks, and whether the network has batch norm.
STREAMS = {
    "10 tasks": ("normalised", 10, False),
    "10 tasks, + 2": ("+ 2", 10, True),
    "50 tasks": ("normalised", 50, False),
}
SAMPLES, SCORED, EPOCHS = 10_000, 3000, 2


class Scores(NamedTuple):
    acc: float
    bwt: float
    worst: float  # the BWT of the task that lost most


def stream(mnist: Task, inputs: str, tasks: int, seed: int, validation: bool) -> list[Task]:
    scale, shift = INPUTS[inputs]
    scored = mnist.train.select(torch.arange(-SCORED, 0)) if validation else mnist.test
    parts = mnist.train.select(torch.arange(SAMPLES)), scored
    whole = Task(*(replace(part, mean=part.mean - shift * part.std, std=part.std / scale) for part in parts))
    return [permuted(whole, generator(seed, task)) for task in range(tasks)]


def score(method: str, optimizer: str, tasks: list[Task], seed: int, norm: bool = True, **options: Any) -> Scores:
    torch.manual_seed(seed)
    layers = [[nn.Linear(width, 100), *[nn.BatchNorm1d(100)] * norm, nn.ReLU()] for width in (784, 100)]
    model = models.MultiHead(nn.Sequential(nn.Flatten(), *layers[0], *layers[1]), 100, 10)
    options |= {"train_mb_size": 64, "train_epochs": EPOCHS, "evaluator": None}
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
    return Scores(fmean(final), fmean(changes), min(changes))


def cell(scores: list[Scores]) -> str:
    return f"{fmean(each.acc for each in scores):.1f}; {fmean(each.bwt for each in scores):+.1f}"


def by_inputs(mnist: Task, seeds: list[int]) -> list[dict[str, Any]]:
    def row(method: str, optimizer: str) -> dict[str, str]:
        runs = {
            inputs: [score(method, optimizer, stream(mnist, inputs, 5, seed, False), seed) for seed in seeds]
            for inputs in INPUTS
        }
        return {"Method": method, "Optimizer": optimizer} | {inputs: cell(scores) for inputs, scores in runs.items()}

    return [show(row(method, optimizer)) for method in METHODS for optimizer in OPTIMIZERS]


def by_energy(mnist: Task, seeds: list[int]) -> list[dict[str, Any]]:
    def row(method: str, energy: float) -> dict[str, Any]:
        runs = {
            name: [score(method, "Adam", stream(mnist, inputs, tasks, s, True), s, norm, energy=energy) for s in seeds]
            for name, (inputs, tasks, norm) in STREAMS.items()
        }
        worst = {"Worst task of 50": f"{min(each.worst for each in runs['50 tasks']):+.1f}"}
        return {"Method": method, "Energy": energy} | {name: cell(scores) for name, scores in runs.items()} | worst

    return [show(row(method, energy)) for method, energies in ENERGIES.items() for energy in energies]


def main() -> None:
    parts = {"inputs": ("protection", by_inputs, [1, 2]), "energy": ("protection-energy", by_energy, [0])}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with MNIST")
    parser.add_argument("--part", choices=parts, default="inputs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "No room is left")
    name, measure, seeds = parts[arguments.part]
    record(name, measure(load("mnist", arguments.data), seeds), seeds=seeds)


if __name__ == "__main__":
    main()
