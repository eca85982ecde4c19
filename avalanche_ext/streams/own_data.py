"""Benchmarks from users' own files."""

import hashlib
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks.scenarios import CLScenario

from avalanche_ext.core.seeding import generator
from avalanche_ext.errors import InputError, require
from avalanche_ext.streams.archives import read_archive
from avalanche_ext.streams.checks import compare_classes
from avalanche_ext.streams.image_cache import DecodedImages
from avalanche_ext.streams.image_files import ImageFiles, class_files, natural_key, subfolders, white_level
from avalanche_ext.streams.sources import data_folder
from avalanche_ext.streams.tasks import Task, by_classes, first, make_benchmark

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "valid")
TEST_SHARE = 0.2
MAX_IMAGE_SIZE = 1024

Files = Mapping[str, Sequence[Path]]


def from_archive(data: str | os.PathLike[str], tasks: int) -> CLScenario:
    """An `.npz` with `x_train`, `y_train`, `x_test` and `y_test`, its sorted classes dealt into `tasks` runs."""
    whole = read_archive(Path(data).expanduser())
    classes = torch.cat([whole.train.y, whole.test.y]).unique().tolist()
    return make_benchmark(by_classes(whole, map(torch.tensor, deal(classes, tasks, data))))


def from_folder(data: str | os.PathLike[str], tasks: int | None = None, image_size: int = 32) -> CLScenario:
    """`data/<task>/train|test|val/<class>/<images>`, of which `tasks` takes the first few.

    `data/train|test|val/<class>/<images>` and `data/<class>/<images>` are dealt into `tasks` runs of sorted
    classes. The latter sets a fixed fifth of each class aside for testing.
    """
    require(1 <= image_size <= MAX_IMAGE_SIZE, "image_size", image_size, f"from 1 to {MAX_IMAGE_SIZE}")
    root, decoded = data_folder(data), DecodedImages(image_size)
    folders = list(subfolders(root).values())
    if any(_has_splits(folder) for folder in folders):
        splits = {folder: _split_files(folder) for folder in first(folders, tasks)}
        if len({"valid" in files for files in splits.values()}) > 1:
            lacking = next(folder for folder, files in splits.items() if "valid" not in files)
            raise InputError(f"{lacking} has no val folder, though other tasks do. Give all tasks one, or none.")
        return make_benchmark(
            [_task(own, _classes(own), decoded, white_level(own.values())) for own in splits.values()]
        )
    if _has_splits(root):
        files = _split_files(root)
        white = white_level(files.values())
    else:
        white = white_level([whole := class_files(root)])
        files = set_test_aside(whole, content=_digest)
    return make_benchmark([_task(files, classes, decoded, white) for classes in deal(_classes(files), tasks, data)])


def _has_splits(folder: Path) -> bool:
    """A class may be called "train", so a split is a folder of that name that holds folders."""
    named = (path for path in folder.iterdir() if path.name.lower() in SPLITS and path.is_dir())
    return any(child.is_dir() and not child.name.startswith((".", "@", "__")) for p in named for child in p.iterdir())


def _split_files(folder: Path) -> dict[str, Files]:
    splits: dict[str, Files] = {}
    for name, path in subfolders(folder).items():
        split = SPLITS.get(name.lower())
        if split is None or split in splits:
            raise InputError(
                f"{path} is not expected. {folder} must hold one train, one test and at most one val folder."
            )
        splits[split] = class_files(path)
    if missing := sorted({"train", "test"} - splits.keys()):
        raise InputError(f"{folder} has no {missing[0]} folder. Lay it out as {folder / missing[0]}/<class>/<images>.")
    _classes(splits)  # A difference in letter case has a more exact message.
    for split in splits.keys() - {"train"}:
        compare_classes(folder, splits["train"], splits[split], split)
    return splits


def set_test_aside(
    files: Mapping[str, Sequence[Any]],
    share: float = TEST_SHARE,
    noun: str = "image",
    content: Callable[[Any], Hashable] = lambda sample: sample,
) -> dict[str, Any]:
    """Samples of the same `content` go to the same split, or the test would hold what was trained on."""
    train, test = {}, {}
    for name, samples in files.items():
        distinct: dict[Hashable, int] = {}
        places = [distinct.setdefault(content(sample), len(distinct)) for sample in samples]
        if len(distinct) < 2:
            copies = " and copies of it" if len(samples) > 1 else ""
            raise InputError(
                f"The class {name!r} has one {noun}{copies}, and training and testing each need one. Add more."
            )
        order = torch.randperm(len(distinct), generator=generator("test split")).tolist()
        tested = set(order[: max(1, round(share * len(distinct)))])
        test[name] = [sample for sample, place in zip(samples, places, strict=True) if place in tested]
        train[name] = [sample for sample, place in zip(samples, places, strict=True) if place not in tested]
    return {"train": train, "test": test}


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _classes(splits: Mapping[str, Files]) -> list[str]:
    names = sorted({name for files in splits.values() for name in files}, key=natural_key)
    for name, other in zip(names, names[1:], strict=False):
        both_in_one_split = any(name in files and other in files for files in splits.values())
        if name.casefold() == other.casefold() and not both_in_one_split:
            raise InputError(
                f"The classes {name!r} and {other!r} differ only in case. Spell them alike in every split."
            )
    return names


def _task(splits: Mapping[str, Files], classes: Sequence[str], decoded: DecodedImages, white: int | None) -> Task:
    parts = {split: ImageFiles(files, classes, decoded, white) for split, files in splits.items()}
    return Task(parts["train"], parts["test"], parts.get("valid"))


def deal(classes: Sequence[Any], tasks: int | None, source: object) -> list[Sequence[Any]]:
    most = len(classes) // 2
    if tasks is None or not 1 <= tasks <= most:
        fix = f"Pass --tasks with a number from 1 to {most}" if most else "Add a class"
        raise InputError(f"{source} has {len(classes)} classes to split into tasks of two or more. {fix}.")
    return [classes[len(classes) * task // tasks : len(classes) * (task + 1) // tasks] for task in range(tasks)]
