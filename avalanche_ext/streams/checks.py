"""What a reader compares before any training: one split with another, and a published set with its known size."""

import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.errors import InputError

MAX_SCALE_RATIO = 8
COMPARED_SAMPLES = 1000
MIN_SAMPLES_FOR_MEANS = 30


def compare_classes(source: object, train: Collection[Any], scored: Collection[Any], split: str = "test") -> None:
    """A class that only `scored` has can never be predicted. If each has one that the other lacks, names disagree."""
    unseen, untested = sorted(set(scored) - set(train)), sorted(set(train) - set(scored))
    if unseen and untested:
        raise InputError(
            f"In {source}, only the {split} split has {_listed(unseen)}, and only the training split has "
            f"{_listed(untested)}. Name and number the classes alike in both, or remove those that are not trained."
        )
    if unseen:
        message = f"In {source}, only the {split} split has {_listed(unseen)}, so those samples count as wrong."
        warnings.warn(message, stacklevel=2)


def _listed(classes: list[Any]) -> str:
    more = f" and {len(classes) - 5} more" if len(classes) > 5 else ""
    return f"the class{'es' * (len(classes) > 1)} {', '.join(map(repr, classes[:5]))}{more}"


def compare_scales(source: object, train: Tensor, test: Tensor) -> None:
    a, b = (x[:: max(1, len(x) // COMPARED_SAMPLES)].float() for x in (train, test))
    ranges = f"x_train runs from {a.min():g} to {a.max():g}, and x_test from {b.min():g} to {b.max():g}"
    small, large = sorted(_typical_size(x) for x in (a, b))
    if 0 < MAX_SCALE_RATIO * small < large:
        raise InputError(f"In {source}, {ranges}. Scale both alike.")
    if min(len(a), len(b)) >= MIN_SAMPLES_FOR_MEANS and abs(a.mean() - b.mean()) > torch.minimum(a.std(), b.std()):
        warnings.warn(f"In {source}, the splits' means lie far apart: {ranges}. Are they scaled alike?", stacklevel=2)


def _typical_size(x: Tensor) -> float:
    """Of the larger values, so that neither a dark ground nor an outlier decides."""
    sizes = x[x != 0].abs()
    return float(sizes.kthvalue(max(1, int(0.9 * len(sizes)))).values) if len(sizes) else 0


def compare_with_published(name: str, source: object, class_sizes: Iterable[int], classes: int, images: int) -> None:
    """Another number of classes makes other tasks. With fewer images the stream is still of use."""
    sizes = list(class_sizes)
    if len(sizes) != classes:
        raise InputError(
            f"{name} has {classes} classes, but {source} has {len(sizes)}. docs/data.md lists the layouts that are "
            "read. For other data, use --benchmark folder."
        )
    if sum(sizes) != images:
        message = f"{name} has {images:,} images, but {source} has {sum(sizes):,}"
        warnings.warn(f"{message}, so results are not comparable with published ones.", stacklevel=2)
