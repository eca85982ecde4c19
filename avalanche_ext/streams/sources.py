"""Public data sets, from an archive, from torchvision's folders, or downloaded."""

import contextlib
import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.datasets import default_dataset_location
from torchvision import datasets

from avalanche_ext.errors import InputError
from avalanche_ext.streams.archives import from_arrays, read_archive
from avalanche_ext.streams.checks import compare_with_published
from avalanche_ext.streams.tasks import Task

Data = str | os.PathLike[str] | None


def _svhn(root: str, train: bool, download: bool) -> Any:
    dataset = datasets.SVHN(root, "train" if train else "test", download=download)
    dataset.targets = dataset.labels
    return dataset


def _emnist(root: str, train: bool, download: bool) -> Any:
    dataset = datasets.EMNIST(root, "balanced", train=train, download=download)
    dataset.data = dataset.data.mT  # EMNIST's files hold each image transposed.
    return dataset


TORCHVISION: dict[str, Callable[..., Any]] = {
    "mnist": datasets.MNIST,
    "fashion-mnist": datasets.FashionMNIST,
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "svhn": _svhn,
    "emnist": _emnist,
}


# Classes, and images in both splits.
SIZES = {
    "mnist": (10, 70_000),
    "fashion-mnist": (10, 70_000),
    "cifar10": (10, 60_000),
    "cifar100": (100, 60_000),
    "svhn": (10, 99_289),
    "emnist": (47, 131_600),
}
_UNREADABLE = (RuntimeError, OSError, EOFError, ValueError, AssertionError, pickle.UnpicklingError)


def data_folder(data: Data) -> Path:
    """Downloads go where Avalanche keeps its own."""
    folder = default_dataset_location("") if data is None else Path(data).expanduser()
    if data is not None and not folder.exists():
        raise InputError(f"There is no file or folder {folder}. Check the path given as data.")
    return folder


def locate(data: Data, name: str, how_to_get: str, in_avalanche: str = "") -> Path:
    """A data set that cannot be downloaded from here: in `data`, `data` itself, or where Avalanche puts it."""
    folder = data_folder(data)
    nearby = [folder / name, *sorted(folder.glob("*")), folder / in_avalanche / name, folder.resolve()]
    for path in nearby:
        if _letters(path.name) == _letters(name) and path.exists():
            return path
    raise InputError(f"{folder / name} is missing. {how_to_get}")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def load(name: str, data: Data) -> Task:
    """`data` is an archive, or a folder with `<name>.npz` or torchvision's files. Without it, this downloads."""
    folder = data_folder(data)
    archive = next((path for path in (folder, folder / f"{name}.npz") if path.is_file()), None)
    whole = read_archive(archive) if archive else _from_torchvision(name, folder, download=data is None)
    classes, images = SIZES[name]
    sizes = torch.cat([whole.train.y, whole.test.y]).bincount().tolist()
    # Permutations make a sound stream of any archive.
    compare_with_published(name, archive or folder, sizes, len(sizes) if name == "mnist" else classes, images)
    return whole


def _from_torchvision(name: str, folder: Path, download: bool) -> Task:
    """Avalanche gives each set a folder of its own."""
    causes, own = [], folder / _letters(name)
    for root, fetch in [(folder, False), *[(own, download)] * (download or own.is_dir())]:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                parts = [TORCHVISION[name](str(root), train=train, download=fetch) for train in (True, False)]
        except _UNREADABLE as error:
            causes.append(" ".join(str(error).split())[:160])
        else:
            return from_arrays(name, *(np.asarray(array) for part in parts for array in (part.data, part.targets)))
    if download:
        raise InputError(
            f"Could not download {name} ({causes[-1]}). Check the connection, or pass --data with a folder that "
            f"holds {name}.npz or torchvision's files."
        )
    raise InputError(
        f"{folder} holds no whole copy of {name} ({causes[-1]}). Put {name}.npz or torchvision's files there, or "
        "leave out --data to download it."
    )
