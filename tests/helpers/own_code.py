"""What a user would name by import path."""

import os
from pathlib import Path

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import STILPlus
from avalanche_ext.experiments.baselines import EWC
from avalanche_ext.streams import from_datasets
from tests.helpers import blobs


def benchmark(seed, n_experiences=2):
    data = TensorDataset(*blobs(0, 120, classes=4))
    return nc_benchmark(data, data, n_experiences, True, seed=seed)


class _Arrays:
    def __init__(self, x, y):
        self.x, self.targets = x.numpy(), y.tolist()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.targets[row]


def numpy_benchmark(seed, n_experiences=2):
    data = _Arrays(*blobs(0, 120, classes=4))
    return nc_benchmark(data, data, n_experiences, True, seed=seed)


def model(input_size, num_classes):
    return nn.Sequential(nn.Linear(input_size, 16), nn.ReLU(), nn.Linear(16, num_classes))


class _Log(SupervisedPlugin):
    """Notes each task begun in $TASK_LOG, and is interrupted at the second task begun."""

    def before_training_exp(self, strategy, **kwargs):
        log = Path(os.environ["TASK_LOG"])
        log.write_text(log.read_text() + str(strategy.experience.current_experience))
        if log.read_text() == "01":
            raise KeyboardInterrupt


def interrupted(plugins, **arguments):
    return STILPlus(plugins=[*plugins, _Log()], **arguments)


def interrupted_baseline(plugins, **arguments):
    return EWC(plugins=[*plugins, _Log()], ewc_lambda=10, **arguments)


def dying(**arguments):
    strategy = STILPlus(**arguments)
    strategy.train = lambda *_, **__: os._exit(1)
    return strategy


def stored_benchmark(data, seed):
    """Each seed has samples of its own."""
    samples = TensorDataset(*torch.load(data)[seed])
    return from_datasets([samples] * 2, [samples] * 2)


def stored_model():
    network = model(12, 3)
    network.load_state_dict(torch.load(os.environ["WEIGHTS"]))
    return network
