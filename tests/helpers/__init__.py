"""Small streams and models that tests share. The checkpoints in tests/fixtures name `Headed` in this module."""

from functools import partial
from pathlib import Path

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from avalanche.training.plugins import LRSchedulerPlugin
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import CUBER, DFGP, GPM, ONE, OSN, SGP, STIL, TRGP, WSN, OSNPlus, STILPlus, SupSup
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.tuning import searched

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
EXACT = [STILPlus, OSNPlus, WSN, SupSup]
APPROXIMATE = [STIL, GPM, OSN, TRGP, CUBER, SGP, DFGP]
RIVALS = [TRGP, CUBER, SGP, DFGP, SupSup]
ALL = [*EXACT, *APPROXIMATE, ONE]


def dataset(x, y, label=None, targets=True):
    attributes = [DataAttribute(y, "targets")] if targets else []
    if label is not None:
        labels = [label] * len(y) if isinstance(label, int) else label
        attributes.append(DataAttribute(labels, "targets_task_labels", use_in_getitem=True))
    return AvalancheDataset([TensorDataset(x, y)], data_attributes=attributes)


def blobs(seed, samples=64, shape=(12,), classes=3, first_class=0, noise=0.5):
    """Classes around random centres. With shape "tokens", each class prefers its own few tokens."""
    draws = torch.Generator().manual_seed(seed)
    y = torch.arange(samples) % classes
    if shape == "tokens":
        preferred = torch.randperm(30, generator=draws)[: 3 * classes].reshape(classes, 3)
        return preferred[y].gather(1, torch.randint(3, (samples, 6), generator=draws)), y + first_class
    centres = torch.randn(classes, *shape, generator=draws)
    return centres[y] + noise * torch.randn(samples, *shape, generator=draws), y + first_class


def stream(*datasets):
    return list(benchmark_from_datasets(train=list(datasets)).train_stream)


def blob_stream(labels=(0, 1, 2), **options):
    return stream(*(dataset(*blobs(100 + index, **options), label) for index, label in enumerate(labels)))


def data_of(experience):
    x, y, *_ = experience.dataset.collate_fn([experience.dataset[i] for i in range(len(experience.dataset))])
    return x, y


def accuracy(strategy, experience, task):
    x, y = data_of(experience)
    return float((strategy.predict(x, task).argmax(1).cpu() == y).float().mean())


class Headed(MultiTaskModule):
    def __init__(self, body, features):
        super().__init__()
        self.body, self.classifier = body, MultiHeadClassifier(features)

    def forward_single_task(self, x, task_label):
        return self.classifier(self.body(x), task_label)


def small_model(heads=True, hidden=32, classes=3):
    body = nn.Sequential(
        nn.Linear(12, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 24), nn.ReLU()
    )
    return Headed(body, 24) if heads else nn.Sequential(*body, nn.Linear(24, classes))


def build(kind, model=None, optimizer=None, scheduler=None, **options):
    """`scheduler` makes a plugin from the optimizer."""
    if model is None:
        torch.manual_seed(0)
        model = small_model()
    optimizer = (optimizer or (lambda p: torch.optim.Adam(p, 0.01)))(model.parameters())
    defaults = {"train_mb_size": 16, "train_epochs": 3, "evaluator": None, "seed": 0}
    if scheduler is not None:
        options["plugins"] = [*options.get("plugins", ()), scheduler(optimizer)]
    defaults["criterion"] = nn.CrossEntropyLoss()
    return kind(model=model, optimizer=optimizer, **{**defaults, **options})


def trained(kind, experiences, model=None, **options):
    strategy = build(kind, model, **options)
    for experience in experiences:
        strategy.train(experience)
    return strategy


def same_predictions(a, b, tasks, shape=(12,)):
    x = torch.randn(20, *shape)
    return all(torch.equal(a.predict(x, task), b.predict(x, task)) for task in tasks)


def on_host(host, *plugins, model=None, **options):
    """One of Avalanche's own strategies, with our plugin."""
    torch.manual_seed(0)
    model = model or small_model(heads=False, classes=9)
    defaults = {"criterion": nn.CrossEntropyLoss(), "train_mb_size": 16, "eval_mb_size": 64, "train_epochs": 3}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return host(model=model, optimizer=optimizer, plugins=list(plugins), **{"evaluator": None, **defaults, **options})


def store_of(strategy):
    return strategy.method._finished.store


def part_of(strategy, kind):
    return strategy.method._parts.find(kind)


def split_benchmark(**options):
    data = TensorDataset(*blobs(0, 360, classes=6))
    return nc_benchmark(data, data, 3, seed=0, **{"task_labels": True, **options})


def families(*seeds, samples=120, **options):
    """Tasks with equal seeds are drawn from one distribution. The last is a larger test set of the first."""
    parts = []
    for label, seed in enumerate(seeds):
        x, y = blobs(seed, samples * len(seeds) + 1000, **options)
        parts.append(dataset(x[label * samples :][:samples], y[label * samples :][:samples], label))
    x, y = blobs(seeds[0], samples * len(seeds) + 1000, **options)
    return stream(*parts, dataset(x[-1000:], y[-1000:], 0))


def wide_model():
    torch.manual_seed(0)
    return Headed(nn.Sequential(nn.Linear(100, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU()), 24)


RELATED = {"samples": 200, "shape": (100,), "classes": 12, "noise": 2.5}


MODELS = {
    "multi": small_model,
    "plain": lambda: small_model(heads=False, classes=9),
    "growing": lambda: nn.Sequential(small_model().body, IncrementalClassifier(24)),
}


def growing_stream():
    return stream(*(dataset(*blobs(index, first_class=2 * index), label) for index, label in enumerate((3, 8, 0, 3))))


def scheduled(kind, model=None, **options):
    def scheduler(optimizer):
        steps = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        return LRSchedulerPlugin(steps, reset_scheduler=False, reset_lr=False)

    return build(kind, model, scheduler=scheduler, **options)


seeds = st.integers(0, 10_000)


def gram_of(rows):
    gram = InputGram()
    for part in rows.split(7):
        gram.add(part[None])
    return gram


def orthonormal(width, rank):
    return torch.linalg.qr(torch.randn(width, width))[0][:, :rank]


def matrices(runs):
    return [run["accuracy_matrix"] for run in runs]


def tried(job, accuracy_of=lambda run: 0.5):
    """The job's searches and their runs, without training. An accuracy of None stands for a failed run."""
    runs = []

    def run_all(asked):
        runs.extend(asked)
        return [{"status": "failed" if acc is None else "finished", "acc": acc} for acc in map(accuracy_of, asked)]

    return searched(job, partial(plan_runs, job), run_all), runs
