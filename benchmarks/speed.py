"""Training time against Avalanche's Naive and against a plain PyTorch loop.

Each strategy learns the same earlier tasks, then times the last. Rounds are interleaved, and a ratio is taken
within its round. Run it on an idle machine.
"""

import argparse
import copy
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from avalanche import training
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from recording import record, show
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import CUBER, GPM, OSN, SGP, STIL, TRGP, WSN, OSNPlus, STILPlus, models, streams
from avalanche_ext.experiments.baselines import Naive

STOCK, SAME_LOADER, FEWER_ASCENTS = "stock Naive", "Naive, our loader", "OSN, ascent_every=4"
NO_FLAT_MINIMA = "OSN without Eq. 8 and 9"
KINDS = {
    STOCK: training.Naive,
    SAME_LOADER: Naive,
    "STIL": STIL,
    "STILPlus": STILPlus,
    "GPM": GPM,
    "WSN": WSN,
    "OSN": OSN,
    "OSNPlus": OSNPlus,
    FEWER_ASCENTS: partial(OSN, ascent_every=4),
    NO_FLAT_MINIMA: partial(OSN, rho=0, mixup_weight=0),
}
# At PMNIST's threshold nearly every layer has related tasks, which is the slow case.
RIVALS = {"SGP": SGP, "TRGP": partial(TRGP, min_projection=0.2), "CUBER": partial(CUBER, min_projection=0.2)}
OPTIMIZERS = {"SGD": partial(torch.optim.SGD, lr=0.01), "Adam": partial(torch.optim.Adam, lr=1e-3)}
TIMED_UNDER = {
    "SGD": (STOCK, SAME_LOADER, "STIL", "STILPlus", "GPM", *RIVALS),
    "Adam": (STOCK, SAME_LOADER, "STIL", "WSN", "OSN", "OSNPlus", FEWER_ASCENTS, NO_FLAT_MINIMA),
}


class EpochTimer(SupervisedPlugin):
    """Times the steps alone, with the fetching of their batches."""

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds = 0.0

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.started = now()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds += now() - self.started


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], Any]) -> float:
    started = now()
    work()
    return now() - started


def as_tensors(benchmark: Any, samples: int) -> tuple[Any, list[Any]]:
    """Tensors under nc_benchmark, which is the stream that stock Avalanche reads fastest."""
    tasks = [task.train.fetch(torch.arange(samples)) for task in benchmark.parts]
    data = [TensorDataset(*task) for task in tasks]
    options = {"one_dataset_per_exp": True, "class_ids_from_zero_in_each_exp": True, "shuffle": False}
    return nc_benchmark(data, data, len(data), True, **options), tasks


def make(name: str, model: nn.Module, optimizer: str, batch: int, device: str, **options: Any) -> Any:
    return (KINDS | RIVALS)[name](
        model=model,
        optimizer=OPTIMIZERS[optimizer](model.parameters()),
        train_mb_size=batch,
        eval_mb_size=256,
        plugins=[EpochTimer()],
        evaluator=None,
        device=device,
        **options,
    )


def timer_of(strategy: Any) -> "EpochTimer":
    return next(plugin for plugin in strategy.plugins if isinstance(plugin, EpochTimer))


def plain_loop(model: nn.Module, optimizer: str, x: torch.Tensor, y: torch.Tensor, batch: int, epochs: int) -> None:
    stepper = OPTIMIZERS[optimizer](model.parameters())
    for _ in range(epochs):
        for inputs, targets in zip(x.split(batch), y.split(batch), strict=True):
            stepper.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            stepper.step()


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def time_training(
    title: str, network: nn.Module, stream: Any, batch: int, epochs: int, names: list[str], rounds: int, device: str
) -> list[dict[str, Any]]:
    benchmark, tasks = stream
    *earlier, last = benchmark.train_stream
    x, y = (tensor.to(device) for tensor in tasks[-1])
    rows = []
    for optimizer in OPTIMIZERS:
        if not (group := [name for name in names if name in TIMED_UNDER[optimizer]]):
            continue
        ready = {name: make(name, copy.deepcopy(network), optimizer, batch, device) for name in group}
        for strategy in ready.values():
            strategy.train_mb_size = 64
            strategy.train(earlier)
            strategy.train_mb_size, strategy.train_epochs = batch, epochs
        whole, steps, ends, plain = {n: [] for n in group}, {n: [] for n in group}, {n: [] for n in group}, []
        for _ in range(rounds):
            plain.append(
                seconds(partial(plain_loop, copy.deepcopy(network).to(device), optimizer, x, y, batch, epochs))
            )
            for name in group:
                strategy = copy.deepcopy(ready[name])
                timer = timer_of(strategy)
                whole[name].append(seconds(partial(strategy.train, last)))
                steps[name].append(timer.seconds)
                ends[name].append(whole[name][-1] - timer.seconds)
        for name in group:
            row = {"Model": title, "Batch": batch, "Optimizer": optimizer, "Strategy": name}
            if STOCK in group:
                row["train() / stock Naive"] = spread([a / b for a, b in zip(whole[name], whole[STOCK], strict=True)])
            row["Step / plain loop"] = spread([a / b for a, b in zip(steps[name], plain, strict=True)])
            row["Step, ms"] = round(1000 * statistics.median(steps[name]) / epochs / len(x.split(batch)), 2)
            row["Start and end of task, s"] = round(statistics.median(ends[name]), 2)
            rows.append(show(row))
    return rows


def own_peak_megabytes() -> float:
    """On Linux. `getrusage` would start from the parent process's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def peak_megabytes(title: str, name: str) -> float:
    """In a process of its own, over three tasks of 512 random images."""
    prepare()
    data = [TensorDataset(torch.randn(512, 3, 32, 32), torch.arange(512) % 10) for _ in range(3)]
    benchmark = nc_benchmark(data, data, 3, True, one_dataset_per_exp=True, class_ids_from_zero_in_each_exp=True)
    model = models.alexnet((3, 32, 32), 10) if title == "AlexNet" else torchvision.models.resnet18(num_classes=10)
    make(name, model, "Adam", 64, "cpu").train(benchmark.train_stream)
    return own_peak_megabytes()


def measure_memory() -> list[dict[str, Any]]:
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for title in ("AlexNet", "ResNet-18"):
            names = [STOCK, "STIL", "STILPlus", "WSN", "OSN", "OSNPlus"]
            peaks = pool.starmap(peak_megabytes, [(title, name) for name in names], chunksize=1)
            for name, peak in zip(names, peaks, strict=True):
                rows.append(
                    show({"Model": title, "Strategy": name, "Peak MB": round(peak), "Ratio": round(peak / peaks[0], 2)})
                )
    return rows


def prepare() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")


def main() -> None:
    parts = ["mlp", "alexnet", "rivals", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with MNIST and CIFAR-100; without it, they are downloaded")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    prepare()
    mlp, alexnet = models.mlp((1, 28, 28), 10), models.alexnet((3, 32, 32), 10)
    timing = {"rounds": arguments.rounds, "device": arguments.device}

    def mnist(samples: int) -> Any:
        return as_tensors(streams.pmnist(arguments.data, 4), samples)

    def cifar() -> Any:
        return as_tensors(streams.cifar100(arguments.data, 3), 1024)

    measurements = {
        "mlp": lambda: (
            time_training("MLP", mlp, mnist(10_000), 10, 2, list(KINDS), **timing)
            + time_training("MLP", mlp, mnist(10_000), 64, 6, list(KINDS), **timing)
        ),
        "alexnet": lambda: time_training(
            "AlexNet",
            alexnet,
            cifar(),
            64,
            1,
            ["STIL", "STILPlus", "WSN", "OSN", FEWER_ASCENTS, NO_FLAT_MINIMA],
            **timing,
        ),
        "rivals": lambda: (
            time_training("MLP", mlp, mnist(10_000), 10, 1, ["GPM", *RIVALS], **timing)
            + time_training("AlexNet", alexnet, cifar(), 64, 2, ["GPM", *RIVALS], **timing)
        ),
        "memory": measure_memory,
    }
    for part in arguments.parts:
        record(f"speed-{part}", measurements[part](), seeds=[0], threads=1, **timing)


if __name__ == "__main__":
    main()
