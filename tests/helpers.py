"""Small streams and models that tests share."""

import torch
from avalanche.benchmarks.scenarios import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, ONE, OSN, STIL, WSN, OSNPlus, STILPlus

EXACT = [STILPlus, OSNPlus, WSN]
APPROXIMATE = [STIL, GPM, OSN]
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


def store_of(strategy):
    return strategy.method._finished.store


def part_of(strategy, kind):
    return strategy.method._parts.find(kind)
