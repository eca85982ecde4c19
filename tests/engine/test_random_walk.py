"""Random walks through train, retrain, forget, interrupt, save, load and export, checked against recorded logits."""

import copy
import random

import pytest
import torch
from avalanche import training
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier
from torch import nn

from avalanche_ext import load
from tests.helpers import ALL, APPROXIMATE, Headed, blobs, build, dataset, on_host, stream

pytestmark = [
    pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning"),
    pytest.mark.filterwarnings("ignore:Task .* ended with the same output"),
]
X = blobs(99, 6)[0]
# By name: the head, how class ids become targets, and the criterion.
TARGETS = {
    "classes, a head per task": (lambda body: Headed(body, 10), lambda y: y, nn.CrossEntropyLoss()),
    "classes, a growing head": (
        lambda body: nn.Sequential(body, IncrementalClassifier(10)),
        lambda y: y,
        nn.CrossEntropyLoss(),
    ),
    "some ignored": (8, lambda y: y.index_fill(0, torch.tensor([1, 5]), -100), nn.CrossEntropyLoss()),
    "soft labels": (8, lambda y: 0.9 * torch.eye(8)[y] + 0.0125, nn.CrossEntropyLoss()),
    "binary": (1, lambda y: (y[:, None] % 2).float(), nn.BCEWithLogitsLoss()),
    "real": (2, lambda y: torch.stack([y, -y], 1) / 8, nn.MSELoss()),
    "tokens": (
        lambda body: nn.Sequential(body, nn.Linear(10, 16), nn.Unflatten(1, (8, 2))),
        lambda y: torch.stack([y, y], 1),
        nn.CrossEntropyLoss(),
    ),
}
HOSTS = {"ours": None, "naive": {}, "replay": {"mem_size": 12}}


class Interrupting(SupervisedPlugin):
    at = None

    def _maybe(self, hook):
        if self.at == hook:
            raise KeyboardInterrupt

    def before_training_exp(self, strategy, **kwargs):
        self._maybe("start")

    def after_update(self, strategy, **kwargs):
        self._maybe("step")

    def after_training_exp(self, strategy, **kwargs):
        self._maybe("end")


class Walk:
    def __init__(self, seed, path):
        self.draws, self.path = random.Random(seed), path
        # Stepping through the lists covers them more evenly than drawing from them would.
        self.kind, self.host = ALL[seed % len(ALL)], list(HOSTS)[seed % len(HOSTS)]
        self.head, self.encode, self.criterion = list(TARGETS.values())[(seed + seed // len(ALL)) % len(TARGETS)]
        self.options = {"infer_task": True, "router_size": 16} if seed % 2 else {"allow_revisit": True}
        self.logits = {}
        self.start()

    def model(self):
        torch.manual_seed(0)
        body = nn.Sequential(nn.Linear(12, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10), nn.Tanh())
        return self.head(body) if callable(self.head) else nn.Sequential(body, nn.Linear(10, self.head))

    def start(self):
        given = {"model": self.model(), "criterion": self.criterion, "train_epochs": 1}
        if self.host == "ours":
            self.strategy = build(self.kind, plugins=[Interrupting()], **given, **self.options)
        else:
            host = training.Replay if self.host == "replay" else training.Naive
            plugins = self.kind.plugin_type(**self.options), Interrupting()
            self.strategy = on_host(host, *plugins, **given, **HOSTS[self.host])

    @property
    def method(self):
        return self.strategy.plugins[0]

    def train(self, label=None, interrupt_at=None):
        if label is None:
            label = self.draws.choice([label for label in range(20) if label not in self.logits])
        x, y = blobs(self.draws.randrange(3), 32, first_class=self.draws.randrange(5))
        x += self.draws.random() / 100  # After an error, the very same samples would be refused.
        data = stream(dataset(x, self.encode(y), 0 if self.method.infer_task else label, targets=False))
        if interrupt_at is not None:
            self.strategy.plugins[1].at = interrupt_at
            with pytest.raises(KeyboardInterrupt):
                self.strategy.train(data)
            self.strategy.plugins[1].at = None
            if interrupt_at != "end":
                return
        else:
            self.strategy.train(data)
        *others, latest = self.method.finished_tasks()
        assert set(others) == self.logits.keys() - {latest} and (self.method.infer_task or latest == label)
        assert not (self.method.infer_task and latest in self.logits)
        for task in [*others, latest] if self.kind in APPROXIMATE else [latest]:
            self.logits[task] = self.method.predict(X, task)
        self.strategy.eval(data)

    def interrupt(self):
        self.train(interrupt_at=self.draws.choice(["start", "step", "end"]))

    def retrain(self):
        self.train(self.any_task())

    def forget(self):
        self.method.forget(task := self.any_task())
        del self.logits[task]

    def save_and_load(self):
        self.method.save(self.path)
        self.start()
        self.method.load(self.path, self.strategy)

    def serve(self):
        self.method.save(self.path, inference_only=True)
        module = load(self.path, self.model())
        assert all(torch.equal(module(X, task), logits) for task, logits in self.logits.items())
        assert not self.method.infer_task or torch.equal(module(X), self.method.predict(X))

    def export(self):
        torch.testing.assert_close(self.method.export(task := self.any_task())(X), self.logits[task])

    def duplicate(self):
        self.strategy = copy.deepcopy(self.strategy)

    def any_task(self):
        return self.draws.choice(list(self.logits))


@pytest.mark.parametrize("seed", range(42))
def test_no_step_of_a_random_walk_changes_another_task(seed, tmp_path):
    walk = Walk(seed, tmp_path / "state")
    steps = ["train", "train", "interrupt", "retrain", "forget", "save_and_load", "serve", "export", "duplicate"]
    for _ in range(12):
        step = walk.draws.choice(steps if walk.logits else steps[:3])
        print(step)
        getattr(walk, step)()
        assert sorted(walk.method.finished_tasks()) == sorted(walk.logits)
        assert all(torch.equal(walk.method.predict(X, task), logits) for task, logits in walk.logits.items())
