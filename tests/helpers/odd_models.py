"""Models that change between tasks, or that reach their own layers in unusual ways. All take 12 features."""

import threading

import torch
from avalanche.models import PNN, FeatureExtractorBackbone
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from tests.helpers import Headed


class Switching(nn.Module):
    """`next_task` adds an adapter and selects it, as PEFT does, and cools the logits."""

    def __init__(self, adapters=1):
        super().__init__()
        self.adapters = nn.ModuleDict({f"a{index}": nn.Linear(12, 24) for index in range(adapters)})
        self.head, self.active, self.temperature = nn.Linear(24, 20), ["a0"], 1.0

    def next_task(self):
        self.active[0] = f"a{len(self.adapters)}"
        self.adapters[self.active[0]] = nn.Linear(12, 24)
        self.temperature *= 0.8

    def forward(self, x):
        return self.head(self.adapters[self.active[0]](x).relu()) / self.temperature


class Closures(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.lock = nn.Linear(12, 24), nn.Linear(24, 20), threading.Lock()
        self.steps = [lambda x: self.first(x).relu(), self.last.forward]

    def forward(self, x):
        return self.steps[1](self.steps[0](x))


class Merging(nn.Linear):
    """Adds its update to its weight for evaluation, as loralib's layers do."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.update, self.merged = nn.Parameter(torch.randn_like(self.weight) / 4), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.update.data if mode else self.update.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return nn.functional.linear(x, self.weight if self.merged else self.weight + self.update, self.bias)


class Tempered(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.scale = nn.Parameter(torch.ones(1, 1))

    def forward(self, x):
        return super().forward(x) * self.scale


def hidden():
    return nn.Linear(12, 24), nn.ReLU()


ODD_MODELS = {
    "cosine": lambda: nn.Sequential(*hidden(), CosineIncrementalClassifier(24)),
    "progressive": lambda: PNN(num_layers=2, in_features=12, hidden_features_per_column=16, adapter="linear"),
    "switching": Switching,
    "closures": Closures,
    "hooked": lambda: nn.Sequential(FeatureExtractorBackbone(nn.Sequential(*hidden()), "1"), nn.Linear(24, 20)),
    "merging": lambda: nn.Sequential(Merging(12, 24), nn.ReLU(), nn.Linear(24, 20)),
    "weight-normed head": lambda: nn.Sequential(*hidden(), weight_norm(nn.Linear(24, 20))),
    "temperature": lambda: Tempered(*hidden(), nn.Linear(24, 20)),
    "parallel": lambda: nn.DataParallel(Headed(nn.Sequential(*hidden()), 24)),
    "compiled": lambda: torch.compile(Headed(nn.Sequential(*hidden()), 24), backend="eager"),
    "compiled layer": lambda: nn.Sequential(
        torch.compile(nn.Sequential(*hidden()), backend="eager"), nn.Linear(24, 20)
    ),
}
