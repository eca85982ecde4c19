"""Faults lie where two features meet. These cases hold every pair of them, and each is held to a plain loop."""

import functools
import itertools

import covertable
import pytest
import torch
import torch.nn.functional as F
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive
from torch import nn

import avalanche_ext
from avalanche_ext import plugins
from tests.helpers import ALL, APPROXIMATE, Headed, blobs, dataset, stream

pytestmark = [
    pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning"),
    pytest.mark.filterwarnings("ignore:Your own loop shows"),
]

FEATURES = {
    "method": [kind.__name__ for kind in ALL],
    "entry": ["train", "learn", "learning", "plugin"],
    "target": ["ids", "soft", "text"],
    "tasks": ["labelled", "routed"],
    "head": ["fixed", "growing", "per-task"],
    "then": ["forget", "load", "export", "return"],
}
TASKS, CLASSES, WIDTH, TRAINED, EPOCHS, BATCH = 3, 3, 60, 192, 12, 32
MAX_BEHIND = 0.06


NOT_OFFERED = [
    {"target": "text", "entry": "train"},  # Avalanche's streams have class ids.
    {"target": "text", "entry": "plugin"},
    {"method": "ONE", "entry": "plugin"},
    {"tasks": "routed", "head": "per-task"},
    {"tasks": "routed", "then": "return"},  # Under the router, each experience is a new task.
]
CONSTRAINTS = [
    {"operator": "or", "conditions": [{"operator": "ne", "left": key, "value": value} for key, value in pair.items()]}
    for pair in NOT_OFFERED
]
CASES = [{key: case[key] for key in FEATURES} for case in covertable.make(FEATURES, constraints=CONSTRAINTS)]


def data_of(task, is_routed):
    """Inputs and classes to train on, to train on further, and to test on."""
    x, y = blobs(task, 2 * TRAINED + 600, (12,), CLASSES, first_class=CLASSES * task * is_routed, noise=0.9)
    x = x @ torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(task)) / 3  # It leaves later tasks room.
    return list(zip(x.split([TRAINED, TRAINED, 600]), y.split([TRAINED, TRAINED, 600]), strict=True))


def model_with(head, classes):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(WIDTH, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    if head == "per-task":
        return Headed(body, 64)
    return nn.Sequential(body, IncrementalClassifier(64) if head == "growing" else nn.Linear(64, classes))


def plain_loop(forward, optimizer, x, y):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(forward(x[rows]), y[rows]).backward()
            optimizer.step()


@functools.cache
def plain_accuracy(tasks, is_routed):
    """Of a network that trains on these tasks at once."""
    (x, y), _, (test_x, test_y) = (
        map(torch.cat, zip(*parts, strict=True)) for parts in zip(*(data_of(t, is_routed) for t in tasks), strict=True)
    )
    model = model_with("fixed", TASKS * CLASSES)
    plain_loop(model, torch.optim.Adam(model.parameters(), 0.003), x, y)
    return float((model.eval()(test_x).argmax(1) == test_y).float().mean())


class Learner:
    def __init__(self, method, entry, target, tasks, head, then):
        self.entry, self.target, self.head, self.is_routed = entry, target, head, tasks == "routed"
        self.width = CLASSES * (TASKS if self.is_routed else 1)
        model = model_with(head, self.width)
        own = {"infer_task": self.is_routed, "router_size": 500, "allow_revisit": then == "return"}
        loop = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.003), "evaluator": None}
        loop |= {"criterion": nn.CrossEntropyLoss(), "train_mb_size": BATCH, "train_epochs": EPOCHS}
        if entry == "plugin":
            self.method = getattr(plugins, f"{method}Plugin")(**own)
            self.strategy = Naive(**loop, plugins=[self.method])
        else:
            self.method = self.strategy = getattr(avalanche_ext, method)(**loop, **own, seed=0)

    def labels(self, y, task):
        if self.target == "soft":
            width = CLASSES * (task + 1) if self.is_routed and self.head == "growing" else self.width
            return 0.9 * F.one_hot(y, width) + 0.1 / width
        return [f"class {9 - each}" for each in y.tolist()] if self.target == "text" else y

    def learn(self, task, x, y):
        labels = self.labels(y, task)
        if self.entry in ("train", "plugin"):
            self.strategy.train(stream(dataset(x, labels, 0 if self.is_routed else task, self.target == "ids"))[0])
        elif self.entry == "learn":
            self.strategy.learn(list(zip(x, labels, strict=True)), task)
        else:
            model = self.strategy.model
            with self.strategy.learning(
                list(zip(x, labels, strict=True)), task, steps=EPOCHS * len(x) // BATCH
            ) as given:
                targets = torch.stack([torch.as_tensor(given[at][1]) for at in range(len(x))])
                forward = functools.partial(model, task_labels=task) if self.head == "per-task" else model
                plain_loop(forward, torch.optim.Adam(model.parameters(), 0.003), x, targets)

    def accuracy(self, tasks):
        x, y = map(torch.cat, zip(*(data_of(task, self.is_routed)[2] for task in tasks), strict=True))
        task = None if self.is_routed else tasks[0]
        names, columns = self.method.classes(task), self.method.predict(x, task).argmax(1).tolist()
        wanted = self.labels(y, 0) if self.target == "text" else y.tolist()
        return sum(names[column] == label for column, label in zip(columns, wanted, strict=True)) / len(y)

    def check(self, tasks):
        for together in [tuple(tasks)] if self.is_routed else [(task,) for task in tasks]:
            assert self.accuracy(together) > plain_accuracy(together, self.is_routed) - MAX_BEHIND


def test_the_cases_hold_every_pair_that_is_offered():
    def pairs(rows):
        return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}

    every = (dict(zip(FEATURES, row, strict=True)) for row in itertools.product(*FEATURES.values()))
    offered = (case.values() for case in every if not any(pair.items() <= case.items() for pair in NOT_OFFERED))
    assert pairs(case.values() for case in CASES) == pairs(offered)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(case.values()))
def test_every_pair_of_features_learns_as_a_plain_loop_does(case, tmp_path):
    learner, tasks = Learner(**case), list(range(TASKS))
    for task in tasks:
        learner.learn(task, *data_of(task, learner.is_routed)[0])
    learner.check(tasks)
    x = data_of(0, learner.is_routed)[2][0]
    before = learner.method.predict(x, 0)
    if case["then"] == "forget":
        learner.method.forget(tasks.pop(1))
    elif case["then"] == "return":
        learner.learn(1, *data_of(1, False)[1])
    elif case["then"] == "load":
        learner.method.save(tmp_path / "state")
        learner = Learner(**case)
        learner.method.load(tmp_path / "state", *[learner.strategy] * (case["entry"] == "plugin"))
    else:
        exported = learner.method.export(0)(x)
        assert torch.equal(exported[:, : before.shape[1]], before)
    learner.check(tasks)
    if case["then"] != "return" or getattr(avalanche_ext, case["method"]) not in APPROXIMATE:
        assert torch.equal(learner.method.predict(x, 0), before)
