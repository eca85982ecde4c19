"""Public data sets, from an archive, from torchvision's folders, or downloaded."""

import contextlib
import io
import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from avalanche_ext.errors import InputError
from avalanche_ext.streams.archives import from_arrays, read_archive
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


def data_folder(data: Data) -> Path:
    """Downloads go where Avalanche keeps its own."""
    folder = Path.home() / ".avalanche" / "data" if data is None else Path(data).expanduser()
    if data is not None and not folder.exists():
        raise InputError(f"There is no file or folder {folder}. Check the path given as data.")
    return folder


def locate(data: Data, name: str, how_to_get: str) -> Path:
    """A data set that cannot be downloaded from here."""
    path = data_folder(data) / name
    if not path.exists():
        raise InputError(f"{path} is missing. {how_to_get}")
    return path


def load(name: str, data: Data) -> Task:
    """`data` is an archive, or a folder with `<name>.npz` or torchvision's files. Without it, this downloads."""
    folder = data_folder(data)
    for archive in (folder, folder / f"{name}.npz"):
        if archive.is_file():
            return read_archive(archive)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            train, test = (
                partial(TORCHVISION[name], str(folder))(train=t, download=data is None) for t in (True, False)
            )
    except (RuntimeError, OSError, EOFError, ValueError, AssertionError, pickle.UnpicklingError) as error:
        cause = " ".join(str(error).split())[:160]
        if data is None:
            raise InputError(
                f"Could not download {name} ({cause}). Check the connection, or pass --data with a folder that "
                f"holds {name}.npz or torchvision's files."
            ) from None
        raise InputError(
            f"{folder} holds no whole copy of {name} ({cause}). Put {name}.npz or torchvision's files there, or "
            "leave out --data to download it."
        ) from None
    return from_arrays(name, *(np.asarray(array) for part in (train, test) for array in (part.data, part.targets)))
