"""Avalanche benchmarks with task labels and class ids from 0 in each task: the papers' streams, and users' files."""

from avalanche_ext.streams.federated import cifar100_fceleba, emnist_femnist, fceleba, femnist, femnist10, mixed
from avalanche_ext.streams.own_data import from_archive, from_folder
from avalanche_ext.streams.own_datasets import from_datasets
from avalanche_ext.streams.papers import (
    cifar100,
    cifar100_superclass,
    five_datasets,
    mini_imagenet,
    permuted_digits,
    pmnist,
    split_mnist,
    tiny_imagenet,
)
from avalanche_ext.streams.texts import from_csv

__all__ = [
    "cifar100",
    "cifar100_fceleba",
    "cifar100_superclass",
    "emnist_femnist",
    "fceleba",
    "femnist",
    "femnist10",
    "five_datasets",
    "from_archive",
    "from_csv",
    "from_datasets",
    "from_folder",
    "mini_imagenet",
    "mixed",
    "permuted_digits",
    "pmnist",
    "split_mnist",
    "tiny_imagenet",
]
