"""The papers' streams of dissimilar tasks. `tasks` takes the first few, and `seed` draws permutations and splits.

`data` is a folder, or an archive of the one data set needed. Without it, torchvision downloads what it can.
`released` prepares a stream as the code released with GPM, WSN and STIL does, where that differs from ours.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks.scenarios import CLScenario
from sklearn.datasets import load_digits
from torchvision.transforms import Compose, RandomCrop, RandomHorizontalFlip

from avalanche_ext.core.seeding import generator
from avalanche_ext.streams import published_folders
from avalanche_ext.streams.archives import from_arrays
from avalanche_ext.streams.image_cache import DecodedImages
from avalanche_ext.streams.image_files import ImageFiles, white_level
from avalanche_ext.streams.own_data import set_test_aside
from avalanche_ext.streams.sources import Data, load
from avalanche_ext.streams.tasks import Task, by_classes, first, make_benchmark, normalised_by_channel, permuted

# The superclass of each of CIFAR-100's classes.
SUPERCLASSES = (
    "4 1 14 8 0 6 7 7 18 3 3 14 9 18 7 11 3 9 7 11 6 11 5 10 7 6 13 15 3 15 0 11 1 10 12 14 16 9 11 5 5 "
    "19 8 8 15 13 14 17 18 10 16 4 17 4 2 0 17 4 18 17 10 3 2 12 12 16 12 1 9 19 2 10 0 1 16 12 9 13 15 "
    "13 16 19 2 4 6 19 5 5 8 19 18 1 2 15 6 0 17 8 14 13 "
)


def permuted_digits(tasks: int = 5, seed: int = 0) -> CLScenario:
    """Scikit-learn's 1,797 digits of 8×8 pixels, every fifth a test sample. Needs no download."""
    digits = load_digits()
    test = np.arange(len(digits.target)) % 5 == 0
    whole = from_arrays("digits", digits.images[~test], digits.target[~test], digits.images[test], digits.target[test])
    return _permutations(whole, tasks, seed)


def pmnist(data: Data = None, tasks: int = 10, seed: int = 0) -> CLScenario:
    """All of MNIST under a new permutation of the pixels per task."""
    return _permutations(load("mnist", data), tasks, seed)


def split_mnist(data: Data = None, tasks: int | None = None) -> CLScenario:
    """MNIST in five tasks: 0 and 1, 2 and 3, and so on."""
    return make_benchmark(by_classes(load("mnist", data), first(torch.arange(10).split(2), tasks)))


def cifar100(
    data: Data = None, tasks: int | None = None, seed: int = 0, classes_per_task: int = 10, released: bool = False
) -> CLScenario:
    """Split CIFAR-100, its classes in random order. Two classes per task make CIFAR-100-50.

    `released` takes the classes in their own order, and normalises each channel on its own.
    """
    return make_benchmark(cifar100_tasks(data, tasks, seed, classes_per_task, released))


def cifar100_tasks(data: Data, tasks: int | None, seed: int, classes_per_task: int, released: bool) -> list[Task]:
    order = torch.arange(100) if released else torch.randperm(100, generator=generator(seed, "classes"))
    whole = load("cifar100", data)
    return by_classes(normalised_by_channel(whole) if released else whole, first(order.split(classes_per_task), tasks))


def cifar100_superclass(data: Data = None, tasks: int | None = None, seed: int = 0) -> CLScenario:
    """CIFAR-100's 20 superclasses in random order, each a task of five classes."""
    superclass = torch.tensor([int(number) for number in SUPERCLASSES.split()])
    groups = [(superclass == s).nonzero().flatten() for s in torch.randperm(20, generator=generator(seed, "classes"))]
    return make_benchmark(by_classes(load("cifar100", data), first(groups, tasks)))


def five_datasets(data: Data = None, tasks: int | None = None, released: bool = False) -> CLScenario:
    """CIFAR-10, MNIST, SVHN, Fashion-MNIST and notMNIST, all as 3×32×32. `released` pads both MNISTs."""

    def task(name: str) -> Task:
        if name != "notmnist":
            whole = load(name, data)
            return Task(whole.train.resized(3, 32, released), whole.test.resized(3, 32, released))
        files = set_test_aside(published_folders.not_mnist(data), share=0.1)
        return _file_tasks(files["train"], files["test"], [list(files["train"])], 32)[0]

    return make_benchmark([task(n) for n in first(["cifar10", "mnist", "svhn", "fashion-mnist", "notmnist"], tasks)])


def mini_imagenet(data: Data = None, tasks: int | None = None, seed: int = 0) -> CLScenario:
    """100 ImageNet classes at 84×84 in 20 tasks. Of each class's 600 images, 100 are for testing."""
    files = set_test_aside(published_folders.mini_imagenet(data), share=1 / 6)
    return make_benchmark(_file_tasks(files["train"], files["test"], _fives(list(files["train"]), tasks, seed), 84))


def tiny_imagenet(data: Data = None, tasks: int | None = None, seed: int = 0, released: bool = False) -> CLScenario:
    """200 classes at 64×64 in 40 tasks. The test images have no public labels, so the validation images test.

    `released` trains on random crops and flips.
    """
    train, test = published_folders.tiny_imagenet(data)
    augment = Compose([RandomCrop(64, padding=4), RandomHorizontalFlip()]) if released else None
    parts = _file_tasks(train, test, _fives(list(train), tasks, seed), 64)
    return make_benchmark([part._replace(augment=augment) for part in parts])


def _permutations(whole: Task, tasks: int, seed: int) -> CLScenario:
    draws = generator(seed, "permutations")
    return make_benchmark([permuted(whole, draws) for _ in range(tasks)])


def _fives(classes: Sequence[str], tasks: int | None, seed: int) -> Sequence[Sequence[str]]:
    order = torch.randperm(len(classes), generator=generator(seed, "classes"))
    return first([[classes[index] for index in group] for group in order.split(5)], tasks)


def _file_tasks(
    train: Mapping[str, Sequence[Path]], test: Mapping[str, Sequence[Path]], groups: Sequence[Sequence[str]], size: int
) -> list[Task]:
    decoded, white = DecodedImages(size), white_level([train, test])
    return [Task(ImageFiles(train, own, decoded, white), ImageFiles(test, own, decoded, white)) for own in groups]
